"""Device memory, from the counters of frameworks that already use a device.

Nothing here imports a framework, starts CUDA or waits for a device.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from leakwatch.readings import Attempt

_Figures = tuple[int, int]  # bytes allocated, bytes reserved


def read(attempt: Attempt) -> tuple[int | None, int | None]:
    """Allocated and reserved bytes, over all devices in use."""
    figures: list[_Figures] = []
    for name in filter(sys.modules.__contains__, _READERS):
        framework = name.partition(".")[0]
        figures += attempt(f"{framework}'s GPU counters", partial(_read_one, name)) or ()
    if not figures:
        return None, None
    return sum(each[0] for each in figures), sum(each[1] for each in figures)


def _read_one(name: str) -> list[_Figures]:
    try:
        return list(_READERS[name](sys.modules.get(name)))
    except AttributeError:  # it is still being imported
        return []


def _torch(cuda: Any) -> Iterator[_Figures]:
    # In a forked child this is False, and CUDA must not be touched there.
    for device in range(cuda.device_count() if cuda.is_initialized() else 0):
        stats = cuda.memory_stats_as_nested_dict(device)
        if stats and stats["reserved_bytes"]["all"]["current"]:
            yield (
                stats["allocated_bytes"]["all"]["current"],
                stats["reserved_bytes"]["all"]["current"],
            )


def _tensorflow(eager: Any) -> Iterator[_Figures]:
    context = eager.context_safe()
    if context is None or not context._initialized:
        return
    for device in context._logical_devices:
        if device.device_type == "GPU":
            info = context.get_memory_info(device.name)
            yield info["current"], info["peak"]  # its pool never shrinks, and is not reported


def _jax(bridge: Any) -> Iterator[_Figures]:
    for backend in list(bridge._backends.values()):
        for device in backend.local_devices() if backend.platform != "cpu" else ():
            if stats := device.memory_stats():
                yield stats["bytes_in_use"], stats.get("pool_bytes", stats["bytes_in_use"])


_READERS = {
    "torch.cuda": _torch,
    "tensorflow.python.eager.context": _tensorflow,
    "jax._src.xla_bridge": _jax,
}
