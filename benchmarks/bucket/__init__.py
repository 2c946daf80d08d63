"""`log_dir` in a bucket: what survives a pod, and what the upload costs."""
