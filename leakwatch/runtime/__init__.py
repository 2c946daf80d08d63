"""What runs when: the watch on each process, the run's thread, and its workers, ranks and actors."""
