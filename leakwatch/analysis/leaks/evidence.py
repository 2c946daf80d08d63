"""Everything known about one thing that grows, before a verdict is reached."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, field
from functools import cached_property

from leakwatch.analysis.leaks.growth import Growth
from leakwatch.model.readings import (
    Blocks,
    CalledPackages,
    Holder,
    Inspection,
    Line,
    NativeHolder,
    PreallocatedBuffer,
)
from leakwatch.report import Frame, Kind, Site


@dataclass(frozen=True)
class Evidence:
    kind: Kind
    growth: Growth
    lines: frozenset[Line] = frozenset()
    sites: tuple[Site, ...] = ()
    frames: frozenset[Frame] = frozenset()  # from the stacks of the largest lines
    holder: Holder | None = None
    other_holders: tuple[str, ...] = ()  # smaller ones that grow with it
    reserves: tuple[PreallocatedBuffer, ...] = ()  # fixed-size buffers that the growth fills
    room_bytes: float = 0  # allocated but not yet written, so the growth may be filling it
    explains: float | None = None  # the share of the measured growth that these lines have
    share: float = 1.0  # like `explains`, but a shortfall within sampling noise is ignored
    is_height: bool = False  # the amount is the height of a sawtooth or of holes, and no growth
    is_of_peaks: bool = False  # the floor is level
    has_other_allocator: bool = False
    is_compiler_thread: bool = False
    inspection: Inspection = field(default_factory=Inspection)
    beneath: CalledPackages = field(default_factory=CalledPackages)  # called by the largest line
    process_bytes: float = math.inf  # the measured size of the whole process
    limit_bytes: float = math.inf  # the most that it may take
    process_gain: float = math.inf  # how much the process grew while watched

    @cached_property
    def blocks(self) -> Blocks:
        """Those of all its lines together."""
        own = (astuple(it) for line, it in self.inspection.blocks.items() if line in self.lines)
        return Blocks(*map(sum, zip(*own, strict=True)))

    @property
    def is_lost(self) -> bool:
        return not self.holder and self.blocks.is_lost

    @property
    def is_kept_by_a_variable(self) -> bool:
        return not self.holder and self.blocks.is_kept_by_a_variable

    @property
    def native_holder(self) -> NativeHolder:
        """That of the line with the most bytes."""
        seen = self.inspection
        lines = sorted(self.lines & seen.blocks.keys(), key=lambda line: -seen.blocks[line].bytes)
        found = None if self.is_lost or not lines else seen.native_holders.get(lines[0])
        return found or NativeHolder()
