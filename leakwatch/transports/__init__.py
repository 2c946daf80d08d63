"""How snapshots travel from a process to its collector, and instructions back."""
