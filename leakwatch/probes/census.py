"""Counts the objects that the garbage collector tracks, by type."""

from __future__ import annotations

import sys
from collections import Counter

from leakwatch.model.readings import ObjectCounts
from leakwatch.probes.heap.atomic_reads import HAS_GIL, read_atomically, tracked_objects
from leakwatch.support.extension import AVAILABLE, native

# Counting stops every thread, and is given up after this long.
LONGEST_PAUSE_SECONDS = 0.07
# Without the extension counting cannot be interrupted, so it is skipped above this many small blocks.
MOST_BLOCKS = 1_000_000
TOP_TYPES = 5
# A top type gets a curve once it is this far above its lowest count. Any step can add fewer.
LEAST_GAIN = 100
MOST_FOLLOWED = 20
_name_of = vars(type)["__name__"].__get__  # a metaclass cannot intercept this


class Census:
    """Successive counts. A type that has grown is in every later count, so that it gets a curve."""

    def __init__(self) -> None:
        self._last: Counter[str] | None = None
        self._lowest: Counter[str] = Counter()
        self._followed: list[str] = []

    def take(self) -> ObjectCounts | None:
        counts = _count() if AVAILABLE else _count_without_extension()
        return self.add(counts) if counts else None

    def add(self, counts: Counter[str]) -> ObjectCounts:
        last, self._last = self._last, counts
        if last is None:
            self._lowest = counts
            return ObjectCounts(counts.total(), None, ())
        self._lowest = self._lowest & counts
        for name, _ in (counts - last).most_common(TOP_TYPES):
            stands_out = counts[name] - self._lowest[name] >= LEAST_GAIN or not self._followed
            if stands_out and name not in self._followed and len(self._followed) < MOST_FOLLOWED:
                self._followed.append(name)
        diffs = tuple((name, counts[name] - last[name]) for name in self._followed)
        return ObjectCounts(counts.total(), counts.total() - last.total(), diffs)


def _count() -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, count in native.count_objects(LONGEST_PAUSE_SECONDS) or ():
        counts[name] += count
    return counts


def _count_without_extension() -> Counter[str]:
    """Python code must not hold the objects while other threads run: a half-built tuple would raise
    SystemError there, and a dropped file would stay unflushed."""
    if not HAS_GIL or sys.getallocatedblocks() > MOST_BLOCKS:
        return Counter()
    return Counter(read_atomically(map(_name_of, map(type, tracked_objects()))))
