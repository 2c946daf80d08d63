"""What takes a run's memory now: each process's account, and the pages that several have in common."""
