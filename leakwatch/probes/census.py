"""The objects that the collector tracks, counted or listed by type."""

from __future__ import annotations

import gc
import time
from collections import Counter
from collections.abc import Callable
from itertools import chain, compress, repeat, starmap
from typing import Any

from leakwatch.probes.extension import AVAILABLE, native
from leakwatch.readings import Count

# Listing the objects stops every thread. Past this pause there is no further census.
LONGEST_PAUSE_SECONDS = 0.08
# A heap with more small blocks than this would pause for longer than that.
MOST_BLOCKS = 4_000_000 if AVAILABLE else 1_000_000
TOP_TYPES = 5
_CHUNK = 20_000
_name_of = vars(type)["__name__"].__get__  # a metaclass cannot intercept this


class Census:
    def __init__(self) -> None:
        self._last: Counter[str] | None = None
        self._too_slow = False

    def take(self, python_blocks: int) -> Count | None:
        if self._too_slow or python_blocks > MOST_BLOCKS:
            return None
        began = time.thread_time()
        by_type = native.count_objects(*gc.get_threshold()) if AVAILABLE else None
        types = _types_of_all() if by_type is None else []
        self._too_slow = time.thread_time() - began > LONGEST_PAUSE_SECONDS and bool(self._last)
        counts: Counter[str] = Counter()
        for kind, count in by_type or ():
            counts[_name_of(kind)] += count
        for start in range(0, len(types), _CHUNK):
            counts.update(map(_name_of, types[start : start + _CHUNK]))
        last, self._last = self._last, counts
        if last is None:
            return Count(counts.total(), None, ())
        return Count(
            counts.total(),
            counts.total() - last.total(),
            tuple((counts - last).most_common(TOP_TYPES)),
        )


def _types_of_all() -> list[type]:
    """One C call lists the objects, takes their types and lets them go, so no other thread ever
    runs while we refer to one. If it did, a half-built tuple would raise SystemError there, and a
    file that it had just dropped would stay unflushed."""
    return list(map(type, chain.from_iterable(starmap(gc.get_objects, [()]))))


def tracked_objects(compare: Callable[[type, type], bool], kind: type) -> list[Any]:
    """Listed, filtered and let go by one C call, for the same reason. `compare` is `operator.is_`
    or `is_not`, and must leave tuples out."""
    everything: list[object] = []
    kept: list[object] = []
    chosen = compress(everything, map(compare, map(type, everything), repeat(kind)))
    stages = chain(
        map(everything.extend, starmap(gc.get_objects, [()])),
        map(kept.extend, [chosen]),
        map(list.clear, [everything]),
    )
    list(stages)
    return kept
