"""Reads that make an object out of another thread's state: a frame, its locals, or a `__dict__`.

On Python 3.11 making that object can start a collection, whose finalizers let the other thread run.
The interpreter then goes on with a frame that has returned, or deadlocks in `sys._current_frames`.
3.10 has these objects ready, and 3.12 collects only between bytecodes.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from itertools import chain, compress, starmap
from typing import Any


def uncollected(read: Callable[..., Any], *arguments: object) -> Any:
    """Calls a built-in with the collector off. One C call turns it off, reads and restores it, so
    no other thread runs meanwhile, to see the setting or to change it."""
    if sys.version_info[:2] != (3, 11):
        return read(*arguments)
    was_enabled: list[bool] = []
    results: list[Any] = []
    restore = starmap(gc.enable, compress([()], was_enabled))
    stages = chain(
        map(was_enabled.append, starmap(gc.isenabled, [()])),
        starmap(gc.disable, [()]),
        map(results.append, starmap(read, [arguments])),
        restore,
    )
    try:
        list(stages)
    finally:
        list(restore)  # already spent, unless the read raised
    return results[0]
