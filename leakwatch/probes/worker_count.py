"""The most workers that this process has had at once. They may end before any search finds them."""

from __future__ import annotations

import os
import sys
from typing import Any

# `Process.start` is no further than this below the call that forks, or that pickles the worker.
_DEPTH = 12

_most: dict[int, int] = {}  # by pid, since a forked child has a count of its own


def note_if_one_is_starting() -> None:
    module = sys.modules.get("multiprocessing.process")
    start = getattr(getattr(module, "BaseProcess", None), "start", None)
    code = getattr(start, "__code__", None)
    # Not this frame: holding itself, it would keep every caller's variables until a collection.
    frame: Any = sys._getframe(1)
    for _ in range(_DEPTH if code else 0):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code is code:  # which has just dropped the ended ones from `_children`
            _most[os.getpid()] = max(most() or 0, len(getattr(module, "_children", ())) + 1)


def most() -> int | None:
    return _most.get(os.getpid())
