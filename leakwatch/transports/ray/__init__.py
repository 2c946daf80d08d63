"""Snapshots from Ray's actors, through its key-value store."""
