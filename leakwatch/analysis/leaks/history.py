"""A process's readings so far, and what can be measured from them without a finding."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from leakwatch.analysis.leaks.growth import Growth, find_growth
from leakwatch.analysis.leaks.metrics import (
    ANONYMOUS,
    CLOSED_SEGMENTS,
    HEAP,
    HEAP_PEAKS,
    MAPPINGS,
    TOUCHED,
    Metric,
)
from leakwatch.analysis.leaks.series import RECENT_SECONDS, Series, floor_of
from leakwatch.analysis.leaks.trace import Trace
from leakwatch.model.readings import ORDINARY, Line, Moment, Reading

# Readings taken between two steps are comparable, since memory is then in the same phase. Other
# readings, such as an evaluation's, are used only once no step has passed for this long.
HOLD_BACK_SECONDS = 30.0
# This share of the run is treated as warm-up when bounding the fastest possible leak.
WARM_UP_SHARE = 0.25
# Growth in address space counts only if at least this share of it becomes resident.
LEAST_RESIDENT = 0.25
# An allocation counts as a jump from this share of the growth. Of three allocations that each
# double the last, the first is a seventh of their sum.
LEAST_JUMP_SHARE = 0.1


class History:
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.series: dict[Metric, Series] = {}
        self.trace: Trace | None = None
        self.now = Moment(0.0)
        self._metrics = metrics
        self._held_back: list[Reading] = []
        self._stepped_at = self._call_began = self.imported_at = -math.inf
        self._modules, self.has_other_allocator, self.room_bytes = 0, False, math.inf

    def note_call(self, outliving: Collection[Line]) -> None:
        """Notes that a new watched call, such as `fit`, began at the last reading. `outliving` are
        the lines that keep memory from one call to the next."""
        self._call_began = self.now.seconds
        if self.trace:
            self.trace.note_call(self._call_began, outliving)

    def add(self, reading: Reading) -> None:
        # What came before the first step was start-up.
        if reading.is_fresh_start or (reading.moment.step and not self.now.step):
            self.series, self.trace, self._held_back, self._stepped_at = {}, None, [], -math.inf
        self.now, self.has_other_allocator = reading.moment, reading.has_other_allocator
        self.room_bytes = math.inf if reading.room_bytes is None else reading.room_bytes
        if reading.modules > self._modules:
            self._modules, self.imported_at = reading.modules, self.now.seconds
        if reading.is_between_steps:
            self._held_back, self._stepped_at = [], self.now.seconds
        self._held_back.append(reading)
        is_used = not 0 < self.now.seconds - self._stepped_at < HOLD_BACK_SECONDS
        self._extend([ANONYMOUS, CLOSED_SEGMENTS], reading)
        while is_used and self._held_back:
            self._extend([*self._metrics, HEAP_PEAKS], self._held_back.pop(0))
        if reading.traced is None:
            self.trace = None
        elif is_used or not self.trace:
            self.trace = self.trace or Trace(self._metrics, self._call_began)
            self.trace.add(reading)

    def _extend(self, metrics: Iterable[Metric], reading: Reading) -> None:
        for metric in metrics:
            if (value := metric.read(reading.vitals)) is not None:
                if metric not in self.series:
                    self.series[metric] = Series(least_drop=metric.least_amount / 3)
                earlier = self.series[metric].values[-1:] * metric.never_falls
                self.series[metric].add(reading.moment, max([value, *earlier]))

    @property
    def start(self) -> Moment:
        return self.series[ANONYMOUS].moments[0] if self.series else self.now

    @property
    def seconds(self) -> float:
        return self.now.seconds - self.start.seconds

    @property
    def has_recent_steps(self) -> bool:
        series = self.series[ANONYMOUS]
        return series.moments[series.index_at(RECENT_SECONDS)].step < self.now.step

    @property
    def process_bytes(self) -> float:
        return max(self.series[ANONYMOUS].values[-3:])

    @property
    def process_gain(self) -> float:
        return self.process_bytes - min(self.series[ANONYMOUS].values)

    @property
    def floor_gain(self) -> float:
        """Since the first step or, with none, since the imports. A late import hides at most half
        of the run."""
        halfway = self.now.seconds - self.seconds / 2
        since = -math.inf if self.now.step else min(self.imported_at, halfway)
        series = filter(None, map(self.series.get, (ANONYMOUS, CLOSED_SEGMENTS)))
        curves = (it.values[bisect_left(it.times[:-1], since) :] for it in series)
        return sum(min(it[-2:]) - min(it[: len(it) // 4 + 1]) for it in curves)

    def gain_of(self, metric: Metric, seconds: float) -> float:
        """Over the most recent `seconds`, for a metric that never falls."""
        series = self.series[metric]
        return series.values[-1] - series.values[series.index_at(seconds)]

    def goes_on(self, growth: Growth) -> bool:
        return self.now.seconds - growth.end.seconds <= 2 * growth.pause_seconds

    @property
    def unwritten_bytes(self) -> float:
        """What malloc has handed out but is not yet resident. Mappings are left out, since a
        library's pool maps more whenever it has filled one."""
        return max(self.series[HEAP].values[-1] - self.series[ANONYMOUS].values[-1], 0)

    def is_resident(self, metric: Metric, growth: Growth) -> bool:
        """The heap's pages do not count for mappings, such as the stacks that glibc keeps for new threads."""
        seconds = self.now.seconds - growth.start.seconds
        gain = self.series[ANONYMOUS].gain_per_second(seconds)
        gain -= self.series[HEAP].gain_per_second(seconds) if metric is MAPPINGS else 0
        return gain >= LEAST_RESIDENT * growth.per_second

    def came_in_jumps(self, growth: Growth) -> bool:
        """Whether the allocators reserved room for this growth in several large jumps, as a
        doubling array does."""
        jumps = []
        for series in filter(None, map(self.series.get, (HEAP, MAPPINGS))):
            floor = floor_of(
                series.values[series.index_at(self.now.seconds - growth.start.seconds) :]
            )
            rises = (later - level for level, later in pairwise(floor))
            jumps += [rise for rise in rises if rise > LEAST_JUMP_SHARE * growth.amount]
        # TOUCHED drops each time that room is allocated which is not yet written.
        is_ahead = self._drops(TOUCHED, growth) >= ORDINARY.recurrences
        return is_ahead and len(jumps) >= ORDINARY.recurrences and sum(jumps) >= growth.amount / 2

    def _drops(self, metric: Metric, growth: Growth) -> int:
        series = self.series[metric]
        values = series.values[series.index_at(self.now.seconds - growth.start.seconds) :]
        return sum(
            it - later > LEAST_JUMP_SHARE / 2 * growth.amount for it, later in pairwise(values)
        )

    def is_fluctuating(self, metric: Metric) -> bool:
        """Whether the metric has recently moved enough to hide a leak, not counting a single jump."""
        series = self.series[metric]
        count = max(len(series.values) - series.index_at(RECENT_SECONDS), 3)
        moves = sorted(abs(later - value) for value, later in pairwise(series.values[-count:]))
        return sum(moves[:-1]) >= metric.least_amount / 2

    def fastest_possible_leak(self) -> float:
        """The fastest leak that could have gone unseen. Gains count twice, since a jump may be imminent."""
        seconds = (1 - WARM_UP_SHARE) * self.seconds
        measured = (
            2 * series.gain_per_second(seconds) + series.noise_per_second(seconds)
            for series in (self.series[HEAP], self.series[ANONYMOUS])
        )
        return max(HEAP.least(seconds) / seconds, *measured)

    def measured_growth(self) -> tuple[float | None, float | None]:
        """The rate at which anonymous memory's floor grows, and for how long that has been steady."""
        if self.seconds < 2:
            return None, None
        series = self.series[ANONYMOUS]
        if (growth := find_growth(series, ANONYMOUS.least)) and growth.is_clear:
            # The later half of the growth may be slower, once loading is over.
            return min(
                growth.per_second, series.gain_per_second(growth.seconds / 2)
            ), growth.seconds
        seconds = 2 * max(RECENT_SECONDS, series.shortest_window)
        return series.gain_per_second(min(self.seconds, seconds)), None
