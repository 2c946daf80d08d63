"""Runs whose `log_dir` is a bucket: copying them there, and reading them back. This needs fsspec."""
