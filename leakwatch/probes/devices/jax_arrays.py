"""How JAX's devices and arrays are read. It keeps a traceback with each array."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from itertools import chain, starmap, tee
from operator import attrgetter, methodcaller
from typing import Any

from leakwatch.libraries import jax as library
from leakwatch.model.device_memory import Block, Caller, DeviceReading
from leakwatch.model.heap import HeapCopy, Hit
from leakwatch.model.readings import Pool
from leakwatch.probes import code
from leakwatch.probes.devices.framework import DeviceTracer, Framework
from leakwatch.probes.heap.atomic_reads import read_atomically
from leakwatch.report import Device, Frame
from leakwatch.support.extension import AVAILABLE

TYPES = library.LIBRARY.array_types
# JAX's arrays there are the host's memory, and are judged as that.
HOST_PLATFORMS = ("cpu",)

_Row = tuple[int, int, Any, Any]  # an array's address, bytes, sharding and traceback
_QUESTIONS: tuple[Callable[[Any], Any], ...] = (
    id,
    methodcaller("on_device_size_in_bytes"),
    attrgetter("_sharding"),
    attrgetter("traceback"),
)


class Jax(Framework):
    MODULE = "jax._src.xla_bridge"

    def read(self, module: Any) -> Iterator[DeviceReading]:
        for device in _devices(module):
            if stats := read_stats(device):
                used, limit = stats["bytes_in_use"], stats.get("bytes_limit")
                source = f"{device}, JAX's pool" if limit else None
                pool = stats.get("pool_bytes", used)
                yield DeviceReading(
                    self.MODULE, Device(str(device), used, pool, used, limit, source)
                )

    @staticmethod
    def tracer(device_name: str) -> DeviceTracer | None:
        devices = (it for it in _devices(sys.modules[Jax.MODULE]) if str(it) == device_name)
        return JaxTracer(next(devices)) if AVAILABLE else None


def _devices(bridge: Any) -> Iterator[Any]:
    for backend in list(bridge._backends.values()):
        yield from backend.local_devices() if backend.platform not in HOST_PLATFORMS else ()


def read_stats(device: Any) -> dict[str, int] | None:
    return device.memory_stats()  # type: ignore[no-any-return]


def ask_size(kind: Any, ask: Callable[[Any], Any]) -> tuple[int, bool]:
    """An array's bytes, and whether it is on a device. `ask` calls a native method on it."""
    return int(ask(kind.on_device_size_in_bytes)), ask(kind.platform) != "cpu"


def read_arrays(device: Any) -> list[_Row]:
    """Of all its client's devices. Each question is native code, so no array is held past the GIL."""
    arrays = chain.from_iterable(starmap(device.client.live_arrays, [()]))
    columns = [
        map(ask, each) for ask, each in zip(_QUESTIONS, tee(arrays, len(_QUESTIONS)), strict=True)
    ]
    return read_atomically(zip(*columns, strict=True))


class JaxTracer(DeviceTracer):
    """A block is known by the address of its array object."""

    sample_bytes = 256  # XLA's alignment

    def __init__(self, device: Any) -> None:
        self._device = device
        self._callers: dict[Any, Caller] = {}  # by traceback

    def disarm(self) -> None:
        self.armed, self._callers = False, {}

    def capture(self) -> list[_Row]:
        return read_arrays(self._device)

    def amounts(self, captured: list[_Row]) -> Iterator[tuple[Caller, float]]:
        return ((block.caller, block.bytes) for _, block in self._on_this_device(captured))

    def blocks(self) -> dict[int, Block]:
        return dict(self._on_this_device(self.capture()))

    def hits(self, copy: HeapCopy) -> Iterator[Hit]:
        kinds = {number for number, kind in enumerate(copy.object_types) if kind.is_unsized}
        nodes = (node for node, number in enumerate(copy.types) if number in kinds)
        return (Hit(copy.addresses[node] % 2**48, node, True) for node in nodes)

    def _on_this_device(self, rows: list[_Row]) -> Iterator[tuple[int, Block]]:
        for address, size, sharding, traceback in rows:
            if traceback is None or self._device not in (devices := sharding.addressable_devices):
                continue
            if traceback not in self._callers:
                frames = (
                    Frame(it.file_name, it.line_num, it.function_name.rpartition(".")[2])
                    for it in traceback.frames
                )
                stack = code.without_checker(tuple(map(code.original, frames)))
                self._callers[traceback] = Caller(code.source_of(Pool.DEVICE, stack), stack)
            yield address, Block(size // len(devices), self._callers[traceback])
