"""Reads the heap into plain data, and holds none of the program's objects while it can run."""
