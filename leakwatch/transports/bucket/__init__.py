"""How a run's files travel to a bucket: through a local folder, which another process uploads."""
