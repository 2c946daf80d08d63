"""Starts a watch in other processes, and brings their reports back."""
