"""The watch on a whole run: its processes, their deaths, its limits and its voice."""
