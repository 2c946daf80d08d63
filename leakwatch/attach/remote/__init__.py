"""Starts a function on a new thread in another Python process, without stopping that process.

`interpreter` finds the Python there, and `call` puts a pending call in its queue. The interpreter
runs that at a safe point: `stub` loads `starter.c`, whose thread runs `bootstrap`.
"""
