"""Runs programs that leak on a GPU or run out of its memory, and marks what leakwatch says."""
