"""The blocks of torch's CUDA allocator, which `native/cuda.c` notes, each with its stack."""

from __future__ import annotations

import _thread
import os
import struct
from collections.abc import Iterator

from leakwatch.model.device_memory import Block, Caller, DeviceTotals, Stretch
from leakwatch.model.heap import HeapCopy, Hit
from leakwatch.model.readings import Pool
from leakwatch.model.shapes import Shape
from leakwatch.probes import code
from leakwatch.probes.devices.framework import DeviceTracer
from leakwatch.probes.heap.torch_tensors import shape_of
from leakwatch.report import Frame
from leakwatch.support.extension import AVAILABLE, native

NO_SITE = 2**32 - 1
_CUBLAS_WORKSPACE = 2**16 - 1  # in place of a shape's number


def read_totals(starts_anew: bool = False) -> dict[int, DeviceTotals]:
    found = (
        DeviceTotals(*figures, _floors(latest), _floors(spread), site, shape, _stretches(spread))  # type: ignore[call-arg]
        for *figures, latest, spread, site, shape in (
            native.device_totals(starts_anew) if AVAILABLE else ()
        )
    )
    return {each.number: each for each in found}


def _floors(packed: bytes) -> list[tuple[float, int]]:
    return list(struct.iter_unpack("QQ16x", packed))


def _stretches(packed: bytes) -> list[Stretch]:
    return list(map(Stretch._make, struct.iter_unpack("QQQq", packed)))


def read_shape(number: int, block_bytes: int | None = None) -> Shape | None:
    """The number may have gone to another shape since its block was made, which the size shows."""
    row = native.device_shape(number)
    shape = shape_of(memoryview(row[0]).cast("q"), row[1]) if row else None
    if shape and block_bytes and not block_bytes / 2 < shape.bytes <= block_bytes:
        return None
    return shape


def block_of(size: int, caller: Caller, iteration: int, shape: int, weight: float = 1) -> Block:
    is_workspace = shape == _CUBLAS_WORKSPACE
    return Block(round(size * weight), caller, iteration, read_shape(shape, size), is_workspace)


class _BlockTable:
    """Call its methods with `lock` held: a failure is looked at on another thread than the readings."""

    def __init__(self) -> None:
        self.lock = _thread.allocate_lock()
        self.generation = -1
        self._callers: dict[int, Caller] = {}
        self._frames: dict[int, Frame] = {}

    def refresh(self, may_renumber: bool = False) -> None:
        generation = native.device_generation(may_renumber)
        if generation != self.generation:
            self.generation, self._callers, self._frames = generation, {}, {}

    def caller(self, site: int) -> Caller:
        if site not in self._callers:
            _, indexes, addresses, first_iteration = native.site(site, True)
            numbers = memoryview(indexes).cast("I").tolist()
            for index in set(numbers).difference(self._frames):
                self._frames[index] = code.original(Frame(*native.frame(index, True)))
            stack = code.without_checker(tuple(map(self._frames.__getitem__, numbers)))
            label = memoryview(addresses).cast("Q")[0]
            self._callers[site] = Caller(
                code.source_of(Pool.DEVICE, stack, "libc10_cuda.so"),
                stack,
                device_number=label >> 48 & 0xFF,
                module_address=label % 2**48,
                is_in_backward=bool(label >> 56),
                first_iteration=first_iteration,
            )
        return self._callers[site]

    def blocks(self, number: int) -> dict[int, Block]:
        self.refresh()
        return self.blocks_in(native.live_blocks(True), number)

    def blocks_in(self, packed: bytes, number: int) -> dict[int, Block]:
        return {
            address: block_of(size, caller, iteration, shape, weight)
            for address, size, weight, site, shape, iteration in struct.iter_unpack(
                "QQfI2xHI", packed
            )
            if site != NO_SITE and (caller := self.caller(site)).device_number == number
        }


TABLE = _BlockTable()
if hasattr(os, "register_at_fork"):  # the thread that held the lock is not in the child
    os.register_at_fork(after_in_child=TABLE.lock._at_fork_reinit)  # type: ignore[attr-defined]


class CudaTracer(DeviceTracer):
    sample_bytes = 512

    def __init__(self, number: int) -> None:
        self._number, self._first_iteration, self._generation = number, 0, -1

    def arm(self) -> None:
        totals = read_totals().get(self._number)
        self._first_iteration = totals.iteration if totals else 0
        self._generation, self.armed = native.device_generation(False), True

    def renew(self) -> bool:
        return native.device_generation(False) == self._generation

    def capture(self) -> tuple[int, bytes]:
        return native.device_generation(False), native.live_sites(True)

    def amounts(self, captured: tuple[int, bytes]) -> list[tuple[Caller, float]]:
        generation, sites = captured
        with TABLE.lock:
            TABLE.refresh()
            if generation != TABLE.generation:  # the sites have new numbers by now
                sites = native.live_sites(True)
            found = [
                (TABLE.caller(int(it)), size) for it, size, _ in struct.iter_unpack("ddd", sites)
            ]
        return [(caller, size) for caller, size in found if caller.device_number == self._number]

    def blocks(self) -> dict[int, Block]:
        """Those made since the trace began."""
        with TABLE.lock:
            live = TABLE.blocks(self._number)
        return {at: block for at, block in live.items() if block.iteration >= self._first_iteration}

    def hits(self, copy: HeapCopy) -> Iterator[Hit]:
        return (Hit(tensor.data, tensor.node, False) for tensor in copy.device_tensors)


def drop_unused_stacks() -> None:
    """The table is never closed, so it would gather every stack that the program has ever had."""
    if AVAILABLE:
        with TABLE.lock:
            TABLE.refresh(may_renumber=True)
