"""Each device's figures, from the frameworks that already use one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from leakwatch.device_memory import Book
from leakwatch.probes import procfs
from leakwatch.probes.devices import cuda_ledger
from leakwatch.readings import Attempt
from leakwatch.report import Device

TORCH, TENSORFLOW, JAX = "torch.cuda", "tensorflow.python.eager.context", "jax._src.xla_bridge"
# JAX's arrays there are the host's memory, and are judged as that.
HOST_PLATFORMS = ("cpu",)


class Counters:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._untouched: dict[
            int, Device | None
        ] = {}  # torch's, while the hooks have not seen them

    def read(self) -> list[tuple[str, Device]]:
        """Each with its framework's module."""
        readers = {TORCH: self._torch, TENSORFLOW: _tensorflow, JAX: _jax}
        found: list[tuple[str, Device]] = []
        for name in filter(sys.modules.__contains__, readers):
            probe = partial(_read_one, name, readers[name])
            found += self._attempt(f"{name.partition('.')[0]}'s GPU counters", probe) or ()
        return found

    def _torch(self, cuda: Any) -> Iterator[Device]:
        """Asking the allocator takes its lock, whose holder may be waiting for the GIL. So once the
        hooks are at work, each device is asked only for what it had before them."""
        books = cuda_ledger.read_books(starts_anew=True)
        # In a forked child this is False, and CUDA must not be touched there.
        for number in range(cuda.device_count() if cuda.is_initialized() else 0):
            if number in books or not books or number not in self._untouched:
                self._untouched[number] = read_torch_device(number, books.get(number))
            if device := self._untouched[number]:
                yield device


def _read_one(name: str, read: Callable[[Any], Iterator[Device]]) -> list[tuple[str, Device]]:
    try:
        return [(name, device) for device in read(sys.modules.get(name))]
    except AttributeError:  # it is still being imported
        return []


def read_torch_device(number: int, book: Book | None) -> Device | None:
    """None if nothing has been allocated on it."""
    if book:
        allocated, reserved = book.allocated_bytes, book.reserved_bytes
    else:
        stats = sys.modules[TORCH].memory_stats_as_nested_dict(number)
        if not (stats and stats["reserved_bytes"]["all"]["current"]):
            return None
        allocated, reserved = (
            stats[f"{it}_bytes"]["all"]["current"] for it in ("allocated", "reserved")
        )
    high = max(allocated, book.highest_lately_bytes if book else 0)
    return Device(f"cuda:{number}", allocated, reserved, high, *torch_limit(number))


def torch_limit(number: int, allowed_bytes: int | None = None) -> tuple[int, str]:
    """With its source. Older releases tell of a fraction only as they fail, with `allowed_bytes`."""
    cuda = sys.modules[TORCH]
    whole = cuda.get_device_properties(number).total_memory
    if allowed_bytes is None:
        fraction_of = getattr(cuda, "get_per_process_memory_fraction", lambda number: 1)
        is_native = cuda.get_allocator_backend() == "native"
        allowed_bytes = round(whole * (fraction_of(number) if is_native else 1))
    return allowed_bytes, f"cuda:{number}" + ("" if allowed_bytes >= whole else ", memory fraction")


@cache
def _is_forked(pid: int) -> bool:
    """The threads behind these two frameworks' counters do not survive a fork."""
    return procfs.is_forked(pid)


def _tensorflow(eager: Any) -> Iterator[Device]:
    context = eager.context_safe()
    if context is None or not context._initialized or _is_forked(os.getpid()):
        return
    for device in context._logical_devices:
        if device.device_type == "GPU":
            info = context.get_memory_info(device.name)
            # Its pool never shrinks, and is not reported, so the peak stands in for it.
            yield Device(
                device.name.rpartition("device:")[2], info["current"], info["peak"], info["current"]
            )


def jax_devices(bridge: Any) -> Iterator[Any]:
    for backend in () if _is_forked(os.getpid()) else list(bridge._backends.values()):
        yield from backend.local_devices() if backend.platform not in HOST_PLATFORMS else ()


def _jax(bridge: Any) -> Iterator[Device]:
    for device in jax_devices(bridge):
        if stats := jax_stats(device):
            used, limit = stats["bytes_in_use"], stats.get("bytes_limit")
            source = f"{device}, JAX's pool" if limit else None
            yield Device(str(device), used, stats.get("pool_bytes", used), used, limit, source)


def jax_stats(device: Any) -> dict[str, int] | None:
    return device.memory_stats()  # type: ignore[no-any-return]
