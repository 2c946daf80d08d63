"""The analysis of one process: takes its readings, asks for probes, and keeps its findings.

A process watched from inside, one watched from outside and a check differ only in their readings.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

from leakwatch.analysis import verdict
from leakwatch.analysis.attribution import attribute
from leakwatch.analysis.cases import Cases
from leakwatch.analysis.growth import Growth, find_growth
from leakwatch.analysis.metrics import ANONYMOUS, HEAP, JUDGED, TOUCHED, Metric
from leakwatch.analysis.series import Series
from leakwatch.analysis.trace import LEAST_EXPLAINED, Suspect, Trace
from leakwatch.readings import MIB, ORDINARY, Inspection, Line, Reading
from leakwatch.report import Finding, Verdict

# A process is watched this long before it is called stable, and this much of its past is searched
# for movement in which a leak could hide.
STABLE_SECONDS = 11.0
# A trace lasts this long at most: one that looks into such movement, and one that looks into
# steady growth, unless the growth itself took longer to show.
DOUBT_TRACE_SECONDS, GROWTH_TRACE_SECONDS = 30.0, 90.0
# While no step passes, a trace waits this long, so as not to slow down the imports.
STEPLESS_WAIT_SECONDS = 20.0
# Two looks at the heap for one metric are this far apart, and ever further while they settle nothing.
FIRST_RETRY_SECONDS = 10.0
# Between two steps, memory is in the same phase each time. So other readings, as of an evaluation,
# are used only once no step has passed for this long.
HOLD_BACK_SECONDS = 30.0
# Address space that has less than this share of its pages taken is no growth.
LEAST_RESIDENT = 0.25
# With this much allocated and not yet written, the first sign of filling is looked into, since
# the buffer may not fit.
LARGE_ROOM_BYTES = 256 * MIB


class Need(NamedTuple):
    """Why a trace is wanted, and for how long at most."""

    reason: Literal["growth", "doubt"]
    seconds: float


class Judge:
    def __init__(self, can_trace: bool = True, metrics: Sequence[Metric] = JUDGED) -> None:
        self.need: Need | None = None
        self._can_trace = can_trace
        self._cases = {metric: Cases(metric) for metric in metrics}
        self._series: dict[Metric, Series] = {}
        self._trace: Trace | None = None
        self._open: dict[Metric, Growth] = {}  # steady growth that no finding accounts for
        self._explained: set[Line] = set()  # in this trace
        self._retries: dict[Metric, tuple[float, float]] = {}  # when, and after what wait
        self._held_back: list[Reading] = []
        self._stepped_at = -math.inf
        self._step = self._reviews = 0

    def add(self, reading: Reading) -> None:
        step, self._step = self._step, reading.moment.step
        # What came before the first step was start-up.
        if reading.is_fresh_start or (self._step and not step):
            self._series.clear()
            self.end_trace()
            self._held_back = []
        self._extend([ANONYMOUS], reading)
        now = reading.moment.seconds
        if reading.is_between_steps:
            self._held_back, self._stepped_at = [], now
        self._held_back.append(reading)
        is_used = not (self._stepped_at < now < self._stepped_at + HOLD_BACK_SECONDS)
        if is_used or HEAP not in self._series:
            for each in self._held_back:
                self._extend(self._cases, each)
            self._held_back = []
        if reading.traced is None:
            self.end_trace()
        elif is_used or not self._trace:
            self._trace = self._trace or Trace(self._cases)
            self._trace.add(reading)

    def _extend(self, metrics: Iterable[Metric], reading: Reading) -> None:
        for metric in metrics:
            if (value := metric.read(reading.vitals)) is not None:
                if metric not in self._series:
                    self._series[metric] = Series(least_tooth=metric.least_amount / 3)
                self._series[metric].add(reading.moment, value)

    def end_trace(self) -> None:
        self._trace = None
        self._explained.clear()

    def review(self) -> list[Suspect]:
        """Brings the findings up to date, and returns the growth that is ready to be explained."""
        earlier, self._open, suspects = self._open, {}, []
        self._reviews += 1
        # Long windows change slowly: those twice as long are looked at half as often.
        longest = ORDINARY.seconds * (self._reviews & -self._reviews)
        for metric, cases in self._cases.items():
            if not (series := self._series.get(metric)):
                continue
            if self._trace:
                cases.stop_quiet(self._trace.live, self._trace.seconds, series.moments[-1])
            growth = cases.follow(
                series, partial(self._least, metric), math.inf if metric in earlier else longest
            )
            if growth and (not metric.must_be_resident or self._is_resident(growth)):
                self._open[metric] = growth
            if self._now >= self._retries.get(metric, (0, 0))[0] and (it := self._suspect(metric)):
                suspects.append(it)
        self.need = self._need() if self._can_trace else None
        return suspects

    def conclude(self, suspect: Suspect, inspection: Inspection) -> None:
        metric, now = suspect.metric, self._series[suspect.metric].moments[-1]
        named = {case.finding.holder for case in self._cases.get(HEAP, Cases(HEAP)).active}
        settled = set(suspect.lines)
        for evidence in attribute(suspect, inspection):
            finding = verdict.decide(evidence)
            if finding is None:
                settled -= evidence.lines
            # The pages of what the heap has a finding for are no second finding.
            elif metric is not TOUCHED or finding.holder not in named - {None}:
                self._cases[metric].enter(finding, evidence, now)
        self._explained |= settled
        self._open.pop(metric, None)
        due, wait = self._retries.get(metric, (-math.inf, 0.0))
        if self._now >= due:
            wait = 2 * wait if self._now < due + wait else FIRST_RETRY_SECONDS
            self._retries[metric] = self._now + wait, wait

    def traced_amount(self, lines: Collection[Line]) -> float:
        return self._trace.live(lines) if self._trace else 0.0

    @property
    def findings(self) -> list[Finding]:
        found = (case.finding for cases in self._cases.values() for case in cases.all)
        return list(filter(verdict.matters, found))

    @property
    def verdict(self) -> Verdict:
        series = self._series.get(ANONYMOUS)
        is_early = series is None or series.span_seconds < STABLE_SECONDS
        if series and self._step and series.span_seconds < verdict.CONFIRM_WITHOUT_CYCLES_SECONDS:
            is_early |= self._step - series.moments[0].step <= ORDINARY.recurrences
        is_growing = any(verdict.raises_doubt(metric, it) for metric, it in self._open.items())
        return verdict.of_process(self.findings, is_early or is_growing)

    @property
    def rules_out_per_second(self) -> float | None:
        """The fastest leak that the readings leave room for, past the first quarter's warm-up. Of
        stairs, one more may have been about to come, so what was gained counts twice."""
        if self.verdict != "stable":
            return None
        seconds = 0.75 * self._series[ANONYMOUS].span_seconds
        measured = (
            2 * series.gain_per_second(seconds) + series.noise_per_second(seconds)
            for metric, series in self._series.items()
            if metric in (HEAP, ANONYMOUS)
        )
        return max(HEAP.least(seconds) / seconds, *measured)

    def measured_growth(self) -> tuple[float | None, float | None]:
        """How fast the floor of the kernel's figure grows, and for how long it has done so steadily."""
        series = self._series.get(ANONYMOUS)
        if series is None or series.span_seconds < 2:
            return None, None
        if (growth := find_growth(series, ANONYMOUS.least)) and growth.is_clear:
            return growth.per_second, growth.seconds
        seconds = max(2 * STABLE_SECONDS, 2 * series.shortest_window)
        return series.gain_per_second(min(series.span_seconds, seconds)), None

    @property
    def _now(self) -> float:
        return self._series[ANONYMOUS].times[-1]

    @property
    def _room_bytes(self) -> float:
        """Mappings are left out: a library's own pool takes another when it has filled one."""
        return max(self._series[HEAP].values[-1] - self._series[ANONYMOUS].values[-1], 0)

    def _least(self, metric: Metric, seconds: float) -> float:
        is_urgent = metric is TOUCHED and self._room_bytes > LARGE_ROOM_BYTES
        return metric.least(seconds) / (12 if is_urgent else 1)

    def _is_resident(self, growth: Growth) -> bool:
        gain = self._series[ANONYMOUS].gain_per_second(self._now - growth.start.seconds)
        return gain >= LEAST_RESIDENT * growth.per_second

    def _suspect(self, metric: Metric) -> Suspect | None:
        trace, growth = self._trace, self._open.get(metric)
        if trace and metric.pools:
            suspect = trace.suspect(metric, growth, self._series[metric].shortest_window)
            is_outdated = growth and any(case.evidence.lines for case in self._cases[metric].all)
            if suspect and (is_outdated or self._is_news(suspect)):
                return suspect
        if growth is None or not growth.is_clear:
            return None
        if metric.is_pages:  # a buffer that fills needs no proof that it lasts
            return Suspect(metric, growth, room_bytes=self._room_bytes * (metric is TOUCHED))
        return Suspect(metric, growth) if self._has_no_line(metric, growth) else None

    def _is_news(self, suspect: Suspect) -> bool:
        fresh = [rate for line, rate in suspect.lines.items() if line not in self._explained]
        seconds = suspect.measured.seconds
        is_large = sum(fresh) * seconds >= suspect.metric.least(seconds)
        return len(fresh) == len(suspect.lines) or is_large

    def _has_no_line(self, metric: Metric, growth: Growth) -> bool:
        """Whether it has lasted, and the tracer has had its chance to explain it."""
        if not verdict.has_lasted(growth):
            return False
        if metric.kind == "unexplained" and not self._is_resident(growth):
            return False
        if not (self._can_trace and metric.pools):
            return True
        needed = max(DOUBT_TRACE_SECONDS, 4 * growth.pause_seconds)
        return (
            self._trace is not None
            and self._trace.seconds >= needed
            and not any(case.evidence.lines for case in self._cases[metric].active)
            and self._trace.untraced_share(metric, growth, self._explained) > LEAST_EXPLAINED
        )

    def _need(self) -> Need | None:
        """Untraced memory is traced too, once a look has not settled it, for its holder's line."""
        lengths = [
            growth.seconds
            for metric, growth in self._open.items()
            if (metric.pools or metric in self._retries or metric.kind == "gpu")
            and metric.kind not in ("allocator", "mapped")
            and (growth.recurrences or growth.seconds >= STEPLESS_WAIT_SECONDS)
        ]
        if lengths:
            return Need("growth", max(GROWTH_TRACE_SECONDS, 2 * max(lengths)))
        series = self._series[ANONYMOUS]
        has_steps = series.moments[series.index_at(STABLE_SECONDS)].step < self._step
        if not (has_steps or series.span_seconds >= STEPLESS_WAIT_SECONDS):
            return None
        if not any(self._is_restless(metric) for metric in self._series if metric.pools):
            return None
        return Need("doubt", DOUBT_TRACE_SECONDS if has_steps else GROWTH_TRACE_SECONDS)

    def _is_restless(self, metric: Metric) -> bool:
        """Whether it has moved enough of late to hide a leak, leaving out a single jump."""
        series = self._series[metric]
        recent = series.values[min(series.index_at(STABLE_SECONDS), max(len(series.values) - 3, 0)) :]
        moves = sorted(abs(later - value) for value, later in pairwise(recent))
        return sum(moves[:-1]) >= metric.least_amount / 2
