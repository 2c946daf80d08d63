"""What the probe for one framework's devices provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from leakwatch.model.device_memory import Block, Caller, DeviceReading
from leakwatch.model.heap import HeapCopy, Hit
from leakwatch.model.readings import IMPORTING, Line, Sample, Source
from leakwatch.probes.tracer import Origin, main_origin
from leakwatch.report import Device


class DeviceTracer(ABC):
    """A `Tracer` for one device. Every block's stack is known at all times, so arming costs nothing."""

    sample_bytes: int  # the smallest block
    armed = False

    @abstractmethod
    def capture(self) -> object: ...

    @abstractmethod
    def amounts(self, captured: Any) -> Iterable[tuple[Caller, float]]:
        """The live bytes of each caller, at the time of a `capture`."""

    @abstractmethod
    def blocks(self) -> Mapping[int, Block]:
        """Those that count as samples, by address."""

    @abstractmethod
    def hits(self, copy: HeapCopy) -> Iterable[Hit]:
        """Which objects have those addresses."""

    def arm(self) -> None:
        self.armed = True

    def disarm(self) -> None:
        self.armed = False

    def renew(self) -> bool:
        return True

    def by_source(self, captured: object) -> Mapping[Source, float]:
        totals: dict[Source, float] = defaultdict(float)
        for caller, amount in self.amounts(captured):
            totals[caller.source] += amount
        return totals

    def samples(
        self, lines: Collection[Line] | None, blocks: bytes | None = None
    ) -> dict[int, Sample]:
        """A block's iteration tells it from a later one at the same address."""
        return {
            address: Sample(caller.source.line, size, size, False, True, iteration=iteration)
            for address, (size, caller, iteration, *_) in self.blocks().items()
            if caller.source.warm_up != IMPORTING and (lines is None or caller.source.line in lines)
        }

    def origin(self, line: Line, only: Collection[Source] = ()) -> Origin | None:
        rows = [(it.source, it.stack, amount) for it, amount in self.amounts(self.capture())]
        return main_origin(line, rows, only)


class Framework(ABC):
    MODULE: str  # which the program has imported if it may be using a device
    SURVIVES_FORK = False  # most have threads behind their counters, which a child lacks
    NOTE_WITHOUT_TRACER: str | None = None

    @abstractmethod
    def read(self, module: Any) -> Iterator[DeviceReading]:
        """Each device that is in use already."""

    @staticmethod
    def with_limit(device: Device) -> Device:
        """For a limit that is too costly to read each time."""
        return device

    @staticmethod
    def outside_bytes(device: Device) -> int | None:
        """What is in use on the device beyond the framework's allocator, if that can be known.

        `device` has come from `with_limit`. This may wait, so it is not for between two steps.
        """
        return None

    @staticmethod
    def tracer(device_name: str) -> DeviceTracer | None:
        return None
