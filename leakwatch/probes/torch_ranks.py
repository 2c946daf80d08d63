"""The rank that torch has given this process."""

from __future__ import annotations

import contextlib
import sys


def in_process_group() -> tuple[int, int] | None:
    """With the count of ranks."""
    groups = sys.modules.get("torch.distributed.distributed_c10d")
    # It may be half imported, or the group may end between two of these calls.
    with contextlib.suppress(AttributeError, NameError, RuntimeError, ValueError):
        if groups and groups.is_initialized() and (size := groups.get_world_size()) > 1:
            return groups.get_rank(), size
    return None


def given_by_spawn() -> int | None:
    """`torch.multiprocessing.spawn` sets no variable. It passes the number as an argument."""
    process = getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)
    wrapper = getattr(sys.modules.get("torch.multiprocessing.spawn"), "_wrap", None)
    is_spawned = process and wrapper and getattr(process, "_target", None) is wrapper
    return process._args[1] if process and is_spawned else None
