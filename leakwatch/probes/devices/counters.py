"""Each device's figures, from the frameworks that already use one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from leakwatch.model.device_memory import DeviceTotals
from leakwatch.model.readings import Attempt
from leakwatch.probes import procfs
from leakwatch.probes.devices import cuda_ledger
from leakwatch.report import Device

TORCH, TENSORFLOW, JAX = "torch.cuda", "tensorflow.python.eager.context", "jax._src.xla_bridge"
# JAX's arrays there are the host's memory, and are judged as that.
HOST_PLATFORMS = ("cpu",)


class DeviceReading(NamedTuple):
    framework: str  # its module
    device: Device
    totals: DeviceTotals | None = None

    @property
    def key(self) -> tuple[str, str]:
        """Two frameworks may give one device the same name."""
        return self.framework, self.device.name


class Counters:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._last: dict[int, Device | None] = {}  # torch's

    def read(self) -> list[DeviceReading]:
        readers = {TORCH: self._torch, TENSORFLOW: _tensorflow, JAX: _jax}
        found: list[DeviceReading] = []
        for name in filter(sys.modules.__contains__, readers):
            probe = partial(_read_one, name, readers[name])
            found += self._attempt(f"{name.partition('.')[0]}'s GPU counters", probe) or ()
        return found

    def _torch(self, cuda: Any) -> Iterator[DeviceReading]:
        """Asking the allocator takes its lock, whose holder may be waiting for the GIL. So once the
        hooks are at work, each device is asked only for what it had before them."""
        books = cuda_ledger.read_totals(starts_anew=True)
        # In a forked child this is False, and CUDA must not be touched there.
        for number in range(cuda.device_count() if cuda.is_initialized() else 0):
            if number in books or not books or number not in self._last:
                self._last[number] = read_torch_device(number, books.get(number))
            if device := self._last[number]:
                yield DeviceReading(TORCH, device, books.get(number))


def _read_one(name: str, read: Callable[[Any], Iterator[DeviceReading]]) -> list[DeviceReading]:
    try:
        return list(read(sys.modules.get(name)))
    except AttributeError:  # it is still being imported
        return []


def number_of(name: str) -> int:
    return int(name.partition(":")[2])


def read_torch_device(number: int, totals: DeviceTotals | None) -> Device | None:
    """None if nothing has been allocated on it."""
    if totals:
        allocated, reserved = totals.allocated_bytes, totals.reserved_bytes
    else:
        stats = sys.modules[TORCH].memory_stats_as_nested_dict(number)
        if not (stats and stats["reserved_bytes"]["all"]["current"]):
            return None
        allocated, reserved = (
            stats[f"{it}_bytes"]["all"]["current"] for it in ("allocated", "reserved")
        )
    high = max(allocated, totals.highest_lately_bytes if totals else 0)
    return Device(f"cuda:{number}", allocated, reserved, high)


def with_torch_limit(device: Device, allowed_bytes: int | None = None) -> Device:
    """Never on the program's thread: in some releases, asking for the fraction sets the thread's device.
    Older ones tell of a fraction only as they fail, with `allowed_bytes`."""
    cuda, number = sys.modules[TORCH], number_of(device.name)
    whole = cuda.get_device_properties(number).total_memory
    if allowed_bytes is None:
        has_fraction = device.reserved_bytes and cuda.get_allocator_backend() == "native"
        fraction_of = getattr(cuda, "get_per_process_memory_fraction", None)
        allowed_bytes = round(whole * (fraction_of(number) if has_fraction and fraction_of else 1))
    source = device.name + ("" if allowed_bytes >= whole else ", memory fraction")
    return replace(device, limit_bytes=allowed_bytes, limit_source=source)


@cache
def _is_forked(pid: int) -> bool:
    """The threads behind these two frameworks' counters do not survive a fork."""
    return procfs.is_forked(pid)


def _tensorflow(eager: Any) -> Iterator[DeviceReading]:
    context = eager.context_safe()
    if context is None or not context._initialized or _is_forked(os.getpid()):
        return
    for device in context._logical_devices:
        if device.device_type == "GPU":
            info = context.get_memory_info(device.name)
            # Its pool never shrinks, and is not reported, so the peak stands in for it.
            name, used = device.name.rpartition("device:")[2], info["current"]
            yield DeviceReading(TENSORFLOW, Device(name, used, info["peak"], used))


def jax_devices(bridge: Any) -> Iterator[Any]:
    for backend in () if _is_forked(os.getpid()) else list(bridge._backends.values()):
        yield from backend.local_devices() if backend.platform not in HOST_PLATFORMS else ()


def _jax(bridge: Any) -> Iterator[DeviceReading]:
    for device in jax_devices(bridge):
        if stats := jax_stats(device):
            used, limit = stats["bytes_in_use"], stats.get("bytes_limit")
            source = f"{device}, JAX's pool" if limit else None
            pool = stats.get("pool_bytes", used)
            yield DeviceReading(JAX, Device(str(device), used, pool, used, limit, source))


def jax_stats(device: Any) -> dict[str, int] | None:
    return device.memory_stats()  # type: ignore[no-any-return]
