"""What takes the memory, and why it ran out."""
