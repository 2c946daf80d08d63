"""Runs whose `log_dir` is a bucket: the uploader, its clients, and reading a run back."""
