"""Each world's address is kept as a plain int, so its memory is not lost, and no library is at fault."""

from loop import FIXED, KIB, watched
from simulator import library

worlds = []
for _ in watched(64 * KIB):
    worlds.append(library.world_open(64 * KIB))  # leaks
    if FIXED:
        library.world_close(worlds.pop())
