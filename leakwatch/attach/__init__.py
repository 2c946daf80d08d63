"""How the watch gets into a process."""
