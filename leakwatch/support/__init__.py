"""What the rest is built on: the clock, threads, files, messages, masking and the error boundary."""
