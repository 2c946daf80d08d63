"""The blocks of torch's CUDA allocator, which `native/cuda.c` notes, each with its stack."""

from __future__ import annotations

import _thread
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import cast

from leakwatch.model.device_memory import Block, Caller, DeviceTotals
from leakwatch.model.readings import IMPORTING, Line, Pool, Sample, Source
from leakwatch.probes import code
from leakwatch.probes.tracer import Origin, main_origin
from leakwatch.report import Frame
from leakwatch.support.extension import AVAILABLE, native

SMALLEST_BLOCK_BYTES = 512


def is_hooked() -> bool:
    """The other back ends do not tell the profiler of their blocks."""
    cuda = sys.modules["torch.cuda"]
    return AVAILABLE and native.has_device_hooks() and cuda.get_allocator_backend() == "native"


def read_totals(starts_anew: bool = False) -> dict[int, DeviceTotals]:
    books = (
        DeviceTotals(*figures, _floors(latest), _floors(spread), refused)  # type: ignore[call-arg]
        for *figures, latest, spread, refused in (
            native.device_totals(starts_anew) if AVAILABLE else ()
        )
    )
    return {totals.number: totals for totals in books}


def _floors(packed: bytes) -> list[tuple[float, int]]:
    return list(struct.iter_unpack("QQ", packed))


class _Ledger:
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
        return {
            address: Block(round(size * weight), caller, iteration)
            for address, size, weight, site, iteration in struct.iter_unpack(
                "QQfI4xI", native.live_blocks(True)
            )
            if (caller := self.caller(site)).device_number == number
        }

    def amounts(self, number: int, live_sites: bytes) -> Iterator[tuple[Caller, float]]:
        for site, amount, _ in struct.iter_unpack("ddd", live_sites):
            if (caller := self.caller(int(site))).device_number == number:
                yield caller, amount


LEDGER = _Ledger()
if hasattr(os, "register_at_fork"):  # the thread that held the lock is not in the child
    os.register_at_fork(after_in_child=LEDGER.lock._at_fork_reinit)  # type: ignore[attr-defined]


class CudaTracer:
    """The ledger is always kept, so a trace of one device only reads it."""

    sample_bytes = SMALLEST_BLOCK_BYTES

    def __init__(self, number: int) -> None:
        self.armed = False
        self._number, self._first_iteration, self._generation = number, 0, -1

    def arm(self) -> None:
        totals = read_totals().get(self._number)
        with LEDGER.lock:
            LEDGER.refresh()
            self._first_iteration, self._generation = (
                totals.iteration if totals else 0,
                LEDGER.generation,
            )
        self.armed = True

    def disarm(self) -> None:
        self.armed = False

    def renew(self) -> bool:
        return native.device_generation(False) == self._generation

    def capture(self) -> object:
        return native.device_generation(False), native.live_sites(True)

    def by_source(self, captured: object) -> Mapping[Source, float]:
        generation, live_sites = cast(tuple[int, bytes], captured)
        totals: dict[Source, float] = defaultdict(float)
        with LEDGER.lock:
            LEDGER.refresh()
            is_current = generation == LEDGER.generation
            for caller, amount in LEDGER.amounts(
                self._number, live_sites if is_current else native.live_sites(True)
            ):
                totals[caller.source] += amount
        return totals

    def samples(
        self, lines: Collection[Line] | None, blocks: bytes | None = None
    ) -> dict[int, Sample]:
        """Those made since the trace began. Their iterations tell them from later ones at the same address."""
        with LEDGER.lock:
            live = LEDGER.blocks(self._number)
        return {
            address: Sample(
                caller.source.line, size, size, False, may_be_owned=True, iteration=iteration
            )
            for address, (size, caller, iteration) in live.items()
            if iteration >= self._first_iteration and caller.source.warm_up != IMPORTING
            if lines is None or caller.source.line in lines
        }

    def origin(self, line: Line, only: Collection[Source] = ()) -> Origin | None:
        with LEDGER.lock:
            LEDGER.refresh()
            amounts = list(LEDGER.amounts(self._number, native.live_sites(True)))
        return main_origin(line, [(it.source, it.stack, amount) for it, amount in amounts], only)


def tend() -> None:
    """A ledger that is never closed would gather every stack that the program has ever had."""
    if AVAILABLE:
        with LEDGER.lock:
            LEDGER.refresh(may_renumber=True)
