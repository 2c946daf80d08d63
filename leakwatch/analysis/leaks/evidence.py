"""Everything known about one thing that grows, before a verdict is reached."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from leakwatch.analysis.leaks.growth import Growth
from leakwatch.model.readings import CalledPackages, Holder, Inspection, Line, PreallocatedBuffer
from leakwatch.report import Frame, Kind, Site


@dataclass(frozen=True)
class Evidence:
    kind: Kind
    growth: Growth
    lines: frozenset[Line] = frozenset()
    sites: tuple[Site, ...] = ()
    frames: frozenset[Frame] = frozenset()  # from the stacks of the largest lines
    holder: Holder | None = None
    reserves: tuple[PreallocatedBuffer, ...] = ()  # fixed-size buffers that the growth fills
    room_bytes: float = 0  # allocated but not yet written, so the growth may be filling it
    explains: float | None = None  # the share of the measured growth that these lines have
    share: float = 1.0  # like `explains`, but a shortfall within sampling noise is ignored
    is_sawtooth: bool = False
    is_compiler_thread: bool = False
    inspection: Inspection = field(default_factory=Inspection)
    beneath: CalledPackages = field(default_factory=CalledPackages)  # called by the largest line
    process_bytes: float = math.inf  # the measured size of the whole process
    process_gain: float = math.inf  # how much the process grew while watched
