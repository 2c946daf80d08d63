"""Holders, garbage and lost references, from a copy of the heap."""
