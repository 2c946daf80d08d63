"""Without the extension: reads of the program's objects that no other thread can come between.

A chain of built-in iterators runs no bytecode, so the GIL is not handed over until it is exhausted. Each
chain starts from something of ours and ends in plain data, and so holds nothing afterwards.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, compress, starmap
from typing import Any, TypeVar

_Item = TypeVar("_Item")

# A free-threaded build has no GIL to rely on, so nothing of the program's is read there.
HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()


def read_atomically(items: Iterable[_Item]) -> list[_Item]:
    """Before Python 3.12 any allocation can start a collection, whose finalizers would let other
    threads run. So the same chain turns the collector off first, and restores it last."""
    was_enabled: list[bool] = []
    results: list[_Item] = []
    restore = starmap(gc.enable, compress([()], was_enabled))
    stages = chain(
        map(was_enabled.append, starmap(gc.isenabled, [()])),
        starmap(gc.disable, [()]),
        map(results.extend, [items]),
        restore,
    )
    try:
        list(stages)
    finally:
        list(restore)  # already exhausted, unless a read raised
    return results


def tracked_objects() -> Iterator[Any]:
    """For use within `read_atomically`, which must exhaust it."""
    return chain.from_iterable(starmap(gc.get_objects, [()]))
