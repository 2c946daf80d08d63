"""All that is known about one thing that grows, before anything is decided."""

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
    frames: frozenset[Frame] = frozenset()  # of the main lines' stacks
    holder: Holder | None = None
    reserves: tuple[PreallocatedBuffer, ...] = ()  # buffers of a fixed size that it fills
    room_bytes: float = 0  # memory that is allocated but not yet written, which it may be filling
    explains: float | None = None  # its share of the measured growth
    share: float = 1.0  # the same, but for what may be the samples' noise
    is_sawtooth: bool = False
    is_compiler_thread: bool = False
    inspection: Inspection = field(default_factory=Inspection)
    beneath: CalledPackages = field(default_factory=CalledPackages)  # the first of its lines
    process_bytes: float = math.inf  # all that the process has, as measured
    process_gain: float = math.inf  # and how much of that came while it was watched
