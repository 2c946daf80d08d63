"""The objects that the collector tracks, counted by type."""

from __future__ import annotations

import sys
from collections import Counter
from functools import lru_cache

from leakwatch.probes.extension import AVAILABLE, native
from leakwatch.probes.heap.one_hold import HAS_GIL, in_one_hold, tracked_objects
from leakwatch.readings import Count

if not AVAILABLE:
    import objgraph

# Counting stops every thread, and is given up after this long.
LONGEST_PAUSE_SECONDS = 0.07
# Without the extension it cannot be given up. A heap with more small blocks would take longer.
MOST_BLOCKS = 1_000_000
TOP_TYPES = 5
_name_of = vars(type)["__name__"].__get__  # a metaclass cannot intercept this


class Census:
    def __init__(self) -> None:
        self._last: Counter[str] | None = None

    def take(self) -> Count | None:
        counts = _count() if AVAILABLE else _count_without_extension()
        if not counts:
            return None
        last, self._last = self._last, counts
        if last is None:
            return Count(counts.total(), None, ())
        return Count(
            counts.total(),
            counts.total() - last.total(),
            tuple((counts - last).most_common(TOP_TYPES)),
        )


def _count() -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, count in native.count_objects(LONGEST_PAUSE_SECONDS) or ():
        counts[name] += count
    return counts


def _count_without_extension() -> Counter[str]:
    """objgraph is Python, so other threads run while it counts, and it must not have their objects:
    a half-built tuple would raise SystemError there, and a dropped file would stay unflushed."""
    if not HAS_GIL or sys.getallocatedblocks() > MOST_BLOCKS:
        return Counter()
    names = in_one_hold(map(_name_of, map(type, tracked_objects())))
    return Counter(objgraph.typestats(map(_stand_in, names)))


@lru_cache(maxsize=8192)
def _stand_in(name: str) -> object:
    return type(name, (), {"__slots__": ()})()
