"""One self-contained page for a report."""
