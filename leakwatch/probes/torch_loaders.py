"""Tells the workers of one `DataLoader` from another's, such as training's from validation's.

A worker cannot tell, so its parent looks as it starts the worker. Every child imports this.
"""

from __future__ import annotations

import sys
import weakref
from itertools import count
from typing import Any

from leakwatch.probes import worker_count

ROLE = "loader worker"
PROCESS_NAME = "pt_data_worker"  # as the kernel shows it
# The loader's frame is no further than this below the call that forks, or that pickles the worker.
_DEPTH = 12

data_set_number = 1  # of this process, if it is a loader's worker; in its parent, of the last one

# Each number's data set and kind of sampler. A number is free again once its data set is gone.
_numbered: dict[int, tuple[weakref.ref[Any], type]] = {}


def number_the_worker_being_started() -> int:
    global data_set_number
    worker_count.note_if_one_is_starting()
    loader = _starting_loader()
    if loader is not None:
        data_set, sampler = vars(loader).get("dataset"), type(vars(loader).get("sampler"))
        owner = data_set if type(data_set).__weakrefoffset__ else loader  # a list has none
        taken = {n: (ref(), kind) for n, (ref, kind) in _numbered.items() if ref() is not None}
        known = (n for n, (other, kind) in taken.items() if other is owner and kind is sampler)
        data_set_number = next(known, None) or next(n for n in count(1) if n not in taken)
        _numbered[data_set_number] = weakref.ref(owner), sampler
    return data_set_number


def _starting_loader() -> Any:
    module = sys.modules.get("torch.utils.data.dataloader")
    iterator = getattr(module, "_MultiProcessingDataLoaderIter", None)
    code = getattr(getattr(iterator, "__init__", None), "__code__", None)
    # Not this frame: holding itself, it would keep every caller's variables until a collection.
    frame: Any = sys._getframe(1)
    for _ in range(_DEPTH if code else 0):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code is code:
            return frame.f_locals.get("loader")
    return None


def own_role() -> tuple[str, int, str | None] | None:
    """This process's role, index and command, if it is a loader's worker."""
    info = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)
    command = f"data set {data_set_number}" if data_set_number > 1 else None
    return (ROLE, info.id, command) if info else None
