"""Leaks that leakwatch was not designed on."""

HELD_OUT = []
