"""What changed between two runs, from their reports."""
