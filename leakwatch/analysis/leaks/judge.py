"""Analyses one process or device: takes its readings, asks for probes, and keeps its findings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from leakwatch.analysis.leaks import verdict
from leakwatch.analysis.leaks.attribution import attribute
from leakwatch.analysis.leaks.child_processes import is_for_children
from leakwatch.analysis.leaks.finding_tracker import (
    PAUSES_PER_WINDOW,
    FindingTracker,
    TrackedFinding,
)
from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.history import History
from leakwatch.analysis.leaks.metrics import (
    CHILDREN,
    DESCRIPTORS,
    FALLBACK_METRICS,
    GPU,
    HEAP,
    JUDGED,
    MAPPINGS,
    PEAKS,
    RESIDENT,
    THREADS,
    TOUCHED,
    Metric,
)
from leakwatch.analysis.leaks.resident_growth import as_resident, resident_share
from leakwatch.analysis.leaks.sawtooth import tall_sawtooth
from leakwatch.analysis.leaks.trace import LEAST_EXPLAINED, Suspect
from leakwatch.model.readings import MIB, ORDINARY, Inspection, Line, Reading
from leakwatch.report import Finding, Verdict

# A trace lasts twice as long as a leak needs to show. The long one is for slow or stepless runs.
SHORT_TRACE_SECONDS, LONG_TRACE_SECONDS = 30.0, 90.0
# While no step passes, a trace waits this long, so as not to slow down the imports.
STEPLESS_WAIT_SECONDS = 20.0
# A heap inspection pauses the program, so the wait before the next one doubles within this range.
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 10.0, 600.0
# A buffer with this much left to fill may not fit, so this share of the usual growth is enough.
LARGE_BUFFER_BYTES, LARGE_BUFFER_SHARE = 256 * MIB, 0.08
# If pipes or threads are growing too, this many new children are a leak and not a pool starting.
LEAST_CHILDREN_WITH_HANDLES = 4


class TraceRequest(NamedTuple):
    """Why a trace is wanted, and for how long at most. "doubt" means that noise could hide a leak."""

    reason: Literal["growth", "doubt"]
    seconds: float


class _RetryKey(NamedTuple):
    """Each kind of inspection backs off separately, so one on weak evidence never delays a better one."""

    metric: Metric
    is_clear: bool = True
    has_lines: bool = False


class Judge:
    def __init__(self, can_trace: bool = True, metrics: Sequence[Metric] = JUDGED) -> None:
        self.history = History(metrics)
        self.need: TraceRequest | None = None
        self._can_trace = can_trace
        self._trackers = {metric: FindingTracker(metric) for metric in metrics}
        self._open: dict[Metric, Growth] = {}  # steady growth that no finding accounts for
        # When the next is due, and the last wait.
        self._retries: dict[_RetryKey, tuple[float, float]] = {}
        self._reviews = 0
        self._resident_share = 1.0  # how much of the allocators' growth is written to

    def add(self, reading: Reading) -> None:
        self.history.add(reading)

    def review(self) -> list[Suspect]:
        """Brings the findings up to date, and returns the growth that is ready to be explained."""
        history, earlier, self._open, suspects = self.history, self._open, {}, []
        self._reviews += 1
        # Long windows change slowly, so a window that is twice as long is checked half as often.
        longest = ORDINARY.seconds * (self._reviews & -self._reviews)
        for metric, tracker in self._trackers.items():
            if not (series := history.series.get(metric)):
                continue
            least = partial(self._least, metric)
            growth = tracker.update(
                series, history.trace, least, math.inf if metric in earlier else longest
            )
            if growth and self._belongs_to(metric, growth):
                self._open[metric] = growth
            suspect = self._suspect(metric)
            if suspect and history.now.seconds >= self._retries.get(_retry_key(suspect), (0, 0))[0]:
                suspects.append(suspect)
        self._update_resident_share()
        self.need = self._need() if self._can_trace else None
        return suspects

    def conclude(self, suspect: Suspect, inspection: Inspection) -> None:
        metric, now = suspect.metric, self.history.now.seconds
        size, gain = self.history.process_bytes, self.history.process_gain
        measured = (
            replace(each, process_bytes=size, process_gain=gain)
            for each in attribute(suspect, inspection)
        )
        decided = [(verdict.decide(each), each) for each in measured]
        # A holder that already has a heap finding gets no second finding for its pages.
        heap = self._active(HEAP) if metric is TOUCHED else ()
        named = {tracked.finding.holder for tracked in heap} - {None}
        found = [(it, evidence) for it, evidence in decided if it and it.holder not in named]
        replaced: list[TrackedFinding] = []
        if found and metric in (HEAP, MAPPINGS):
            for tracker in filter(None, map(self._trackers.get, FALLBACK_METRICS)):
                replaced, tracker.all = replaced + tracker.all, []
        self._trackers[metric].record(found, self.history.series[metric].moments[-1], replaced)
        if trace := self.history.trace:
            undecided = (evidence.lines for finding, evidence in decided if finding is None)
            trace.explained[metric] |= set(suspect.lines).difference(*undecided)
        self._open.pop(metric, None)
        self._update_resident_share()
        due, wait = self._retries.get(_retry_key(suspect), (0.0, FIRST_RETRY_SECONDS / 2))
        if now >= due:
            wait = min(2 * wait, LONGEST_RETRY_SECONDS)
            self._retries[_retry_key(suspect)] = now + wait, wait

    @property
    def findings(self) -> list[Finding]:
        # Hide pipes and threads while children grow unexplained: they may belong to that finding.
        hidden: set[Metric] = set()
        if CHILDREN in self._open and not self._trackers[CHILDREN].all:
            hidden |= {THREADS, DESCRIPTORS}
        if self._active(RESIDENT):
            hidden.add(TOUCHED)
        found = (
            as_resident(tracked.finding, self._resident_share if metric in (HEAP, MAPPINGS) else 1)
            for metric, tracker in self._trackers.items()
            for tracked in tracker.all
            if metric not in hidden and not self._is_compiled_code(metric, tracked)
        )
        return list(filter(verdict.is_worth_reporting, found))

    def _is_compiled_code(self, metric: Metric, tracked: TrackedFinding) -> bool:
        """Whether this mapping is a compiler's output, which a heap finding already covers."""
        is_from_compiler = metric is MAPPINGS and tracked.evidence.is_compiler_thread
        return is_from_compiler and any(each.evidence.lines for each in self._trackers[HEAP].all)

    def _belongs_to(self, metric: Metric, growth: Growth) -> bool:
        """Whether the growth is real memory, and is not already covered by another metric."""
        if metric is RESIDENT:
            return not self._has_growth(HEAP, MAPPINGS) and self.history.came_in_jumps(growth)
        if metric is PEAKS:
            return bool(self._trackers[PEAKS].all) or bool(tall_sawtooth(self.history, growth))
        return not metric.must_be_resident or self.history.is_resident(growth)

    def _has_growth(self, *metrics: Metric) -> bool:
        return any(each in self._open or self._active(each) for each in metrics)

    def _active(self, *metrics: Metric) -> list[TrackedFinding]:
        trackers = filter(None, map(self._trackers.get, metrics))
        return [tracked for tracker in trackers for tracked in tracker.active]

    def _update_resident_share(self) -> None:
        if RESIDENT in self._trackers:
            share = resident_share(self._active(HEAP, MAPPINGS), self.history)
            self._resident_share = share or self._resident_share

    @property
    def verdict(self) -> Verdict:
        return verdict.of_process(self.findings, self._open, self.history.start, self.history.now)

    @property
    def rules_out_per_second(self) -> float | None:
        return self.history.fastest_possible_leak() if self.verdict == "stable" else None

    def _least(self, metric: Metric, seconds: float) -> float:
        if metric is CHILDREN and self._has_growth(THREADS, DESCRIPTORS):
            return LEAST_CHILDREN_WITH_HANDLES
        is_urgent = metric is TOUCHED and self.history.unwritten_bytes > LARGE_BUFFER_BYTES
        return metric.least(seconds) * (LARGE_BUFFER_SHARE if is_urgent else 1)

    def _suspect(self, metric: Metric) -> Suspect | None:
        history, growth, trace = self.history, self._open.get(metric), self.history.trace
        if metric is PEAKS:
            is_counted = self._active(HEAP, MAPPINGS, TOUCHED, RESIDENT)
            return None if is_counted else tall_sawtooth(history, growth)
        if trace and metric.pools:
            shortest, least = history.series[metric].shortest_window, partial(self._least, metric)
            suspect = trace.suspect(metric, growth, shortest, least)
            is_outdated = growth and any(it.evidence.lines for it in self._trackers[metric].all)
            if suspect and (is_outdated or trace.is_new(suspect)):
                return suspect
        if growth is None or not growth.is_clear:
            return None
        if metric is CHILDREN and (lines := self._lines_asking_for_children()):
            return Suspect(metric, growth, dict.fromkeys(lines, growth.per_second / len(lines)))
        if metric.is_pages:  # a filling buffer is explained at once, without waiting
            return Suspect(metric, growth, room_bytes=history.unwritten_bytes * (metric is TOUCHED))
        is_real = metric.kind != "unexplained" or history.is_resident(growth)
        is_ready = is_real and verdict.has_lasted(growth) and self._has_no_line(metric, growth)
        return Suspect(metric, growth) if is_ready else None

    def _lines_asking_for_children(self) -> list[Line]:
        """Under a fork server no line starts the children, so use the lines that open their pipes."""
        trace, pipes = self.history.trace, self._active(DESCRIPTORS)
        if not trace or trace.has_sources(CHILDREN):
            return []
        return [line for it in pipes if is_for_children(it.finding) for line in it.evidence.lines]

    def _has_no_line(self, metric: Metric, growth: Growth) -> bool:
        """Whether the growth cannot be traced, or a long enough trace found no line for it."""
        trace = self.history.trace
        return not (self._can_trace and metric.pools) or (
            trace is not None
            and trace.seconds >= max(SHORT_TRACE_SECONDS, PAUSES_PER_WINDOW * growth.pause_seconds)
            and not any(it.evidence.lines for it in self._active(metric))
            and trace.untraced_share(metric, growth) > LEAST_EXPLAINED
        )

    def _is_pool(self, growth: Growth) -> bool:
        """Whether pages are taken outside malloc's blocks, as a library's private pool takes them."""
        is_large = growth.amount >= verdict.LEAST_UNACCOUNTED_BYTES
        return is_large and not self.history.unwritten_bytes

    def _need(self) -> TraceRequest | None:
        """The trace to ask for. Untraceable growth gets one too, which may show the line filling
        its holder."""
        lengths = [
            growth.seconds
            for metric, growth in self._open.items()
            if metric.pools
            or metric.kind == "gpu"
            or metric in FALLBACK_METRICS
            or (metric is TOUCHED and (_RetryKey(metric) in self._retries or self._is_pool(growth)))
            if growth.recurrences or growth.seconds >= STEPLESS_WAIT_SECONDS
        ]
        history, trace = self.history, self.history.trace
        if lengths or (trace and trace.has_new_growth(GPU if GPU in self._trackers else HEAP)):
            return TraceRequest("growth", max(LONG_TRACE_SECONDS, 2 * max(lengths, default=0)))
        if not any(history.is_fluctuating(metric) for metric in history.series if metric.pools):
            return None
        if history.has_recent_steps:
            return TraceRequest("doubt", SHORT_TRACE_SECONDS)
        return (
            TraceRequest("doubt", LONG_TRACE_SECONDS)
            if history.seconds >= STEPLESS_WAIT_SECONDS
            else None
        )


def _retry_key(suspect: Suspect) -> _RetryKey:
    return _RetryKey(suspect.metric, suspect.measured.is_clear, bool(suspect.lines))
