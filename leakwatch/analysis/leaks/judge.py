"""The analysis of one process: takes its readings, asks for probes, and keeps its findings."""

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
    GPU,
    HEAP,
    JUDGED,
    LAST_RESORTS,
    MAPPINGS,
    PEAKS,
    RESIDENT,
    THREADS,
    TOUCHED,
    Metric,
)
from leakwatch.analysis.leaks.resident_growth import as_resident, resident_share
from leakwatch.analysis.leaks.sawtooth import tall_tooth
from leakwatch.analysis.leaks.trace import LEAST_EXPLAINED, Suspect
from leakwatch.model.readings import MIB, ORDINARY, Inspection, Line, Reading
from leakwatch.report import Finding, Verdict

# A trace has twice the time that a leak needs to show: with steps, and without or if it is slow.
SHORT_TRACE_SECONDS, LONG_TRACE_SECONDS = 30.0, 90.0
# While no step passes, a trace waits this long, so as not to slow down the imports.
STEPLESS_WAIT_SECONDS = 20.0
# A look at the heap stops the program, so the wait for the next doubles, from and to these.
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 10.0, 600.0
# A buffer with this much still to fill may not fit, so it is looked for at this share of the usual growth.
LARGE_BUFFER_BYTES, LARGE_BUFFER_SHARE = 256 * MIB, 0.08
# Where pipes or threads pile up, this many more children are their cause rather than a pool's start.
LEAST_CHILDREN_WITH_HANDLES = 4


class TraceRequest(NamedTuple):
    """Why a trace is wanted, and for how long at most."""

    reason: Literal["growth", "doubt"]
    seconds: float


class _Look(NamedTuple):
    """A look at growth that may be chance, or that has no lines yet, does not put off a better one."""

    metric: Metric
    is_clear: bool = True
    has_lines: bool = False


class Judge:
    def __init__(self, can_trace: bool = True, metrics: Sequence[Metric] = JUDGED) -> None:
        self.history = History(metrics)
        self.need: TraceRequest | None = None
        self._can_trace = can_trace
        self._cases = {metric: FindingTracker(metric) for metric in metrics}
        self._open: dict[Metric, Growth] = {}  # steady growth that no finding accounts for
        self._retries: dict[_Look, tuple[float, float]] = {}  # when, and after what wait
        self._reviews = 0
        self._resident_share = 1.0  # of the growth that the allocators count

    def add(self, reading: Reading) -> None:
        self.history.add(reading)

    def review(self) -> list[Suspect]:
        """Brings the findings up to date, and returns the growth that is ready to be explained."""
        history, earlier, self._open, suspects = self.history, self._open, {}, []
        self._reviews += 1
        # Long windows change slowly: those twice as long are looked at half as often.
        longest = ORDINARY.seconds * (self._reviews & -self._reviews)
        for metric, cases in self._cases.items():
            if not (series := history.series.get(metric)):
                continue
            least = partial(self._least, metric)
            growth = cases.follow(
                series, history.trace, least, math.inf if metric in earlier else longest
            )
            if growth and self._is_its_own(metric, growth):
                self._open[metric] = growth
            suspect = self._suspect(metric)
            if suspect and history.now.seconds >= self._retries.get(_key(suspect), (0, 0))[0]:
                suspects.append(suspect)
        self._weigh()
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
        # The pages of what the heap has a finding for are no second finding.
        heap = self._cases[HEAP].active if metric is TOUCHED else ()
        named = {case.finding.holder for case in heap} - {None}
        found = [(it, evidence) for it, evidence in decided if it and it.holder not in named]
        replaced: list[TrackedFinding] = []
        if found and metric in (HEAP, MAPPINGS):
            for cases in filter(None, map(self._cases.get, LAST_RESORTS)):
                replaced, cases.all = replaced + cases.all, []
        self._cases[metric].enter(found, self.history.series[metric].moments[-1], replaced)
        if trace := self.history.trace:
            put_off = (evidence.lines for finding, evidence in decided if finding is None)
            trace.explained[metric] |= set(suspect.lines).difference(*put_off)
        self._open.pop(metric, None)
        self._weigh()
        due, wait = self._retries.get(_key(suspect), (0.0, FIRST_RETRY_SECONDS / 2))
        if now >= due:
            wait = min(2 * wait, LONGEST_RETRY_SECONDS)
            self._retries[_key(suspect)] = now + wait, wait

    @property
    def findings(self) -> list[Finding]:
        # Pipes and threads wait for the finding about the children that they may come with.
        hidden: set[Metric] = set()
        if CHILDREN in self._open and not self._cases[CHILDREN].all:
            hidden |= {THREADS, DESCRIPTORS}
        if RESIDENT in self._cases and self._cases[RESIDENT].active:
            hidden.add(TOUCHED)
        found = (
            as_resident(case.finding, self._resident_share if metric in (HEAP, MAPPINGS) else 1)
            for metric, cases in self._cases.items()
            for case in cases.all
            if metric not in hidden and not self._is_compiled_code(metric, case)
        )
        return list(filter(verdict.matters, found))

    def _is_compiled_code(self, metric: Metric, case: TrackedFinding) -> bool:
        """Whether a compiler maps it for the compilations that the heap has a finding for."""
        is_compilers = metric is MAPPINGS and case.evidence.is_compilers_thread
        return is_compilers and any(each.evidence.lines for each in self._cases[HEAP].all)

    def _is_its_own(self, metric: Metric, growth: Growth) -> bool:
        """Whether it is real, and no other metric has it."""
        if metric is RESIDENT:
            return not self._has_growth(HEAP, MAPPINGS) and self.history.has_leapt_ahead_of(growth)
        if metric is PEAKS:
            return bool(self._cases[PEAKS].all) or bool(tall_tooth(self.history, growth))
        return not metric.must_be_resident or self.history.is_resident(growth)

    def _has_growth(self, *metrics: Metric) -> bool:
        return any(each in self._open or self._cases[each].active for each in metrics)

    def _weigh(self) -> None:
        if RESIDENT in self._cases:
            active = [case for it in (HEAP, MAPPINGS) for case in self._cases[it].active]
            self._resident_share = resident_share(active, self.history) or self._resident_share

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
            is_counted = any(self._cases[it].active for it in (HEAP, MAPPINGS, TOUCHED, RESIDENT))
            return None if is_counted else tall_tooth(history, growth)
        if trace and metric.pools:
            shortest, least = history.series[metric].shortest_window, partial(self._least, metric)
            suspect = trace.suspect(metric, growth, shortest, least)
            is_outdated = growth and any(case.evidence.lines for case in self._cases[metric].all)
            if suspect and (is_outdated or trace.is_news(suspect)):
                return suspect
        if growth is None or not growth.is_clear:
            return None
        if metric is CHILDREN and (lines := self._lines_asking_for_children()):
            return Suspect(metric, growth, dict.fromkeys(lines, growth.per_second / len(lines)))
        if metric.is_pages:  # a buffer that fills needs no proof that it lasts
            return Suspect(metric, growth, room_bytes=history.unwritten_bytes * (metric is TOUCHED))
        is_real = metric.kind != "unexplained" or history.is_resident(growth)
        is_ready = is_real and verdict.has_lasted(growth) and self._has_no_line(metric, growth)
        return Suspect(metric, growth) if is_ready else None

    def _lines_asking_for_children(self) -> list[Line]:
        """A fork server starts them elsewhere, so the lines that open their pipes stand in."""
        trace, pipes = self.history.trace, self._cases[DESCRIPTORS].active
        if not trace or trace.has_sources(CHILDREN):
            return []
        return [
            line for case in pipes if is_for_children(case.finding) for line in case.evidence.lines
        ]

    def _has_no_line(self, metric: Metric, growth: Growth) -> bool:
        """Whether the tracer has had its chance to explain it."""
        trace = self.history.trace
        return not (self._can_trace and metric.pools) or (
            trace is not None
            and trace.seconds >= max(SHORT_TRACE_SECONDS, PAUSES_PER_WINDOW * growth.pause_seconds)
            and not any(case.evidence.lines for case in self._cases[metric].active)
            and trace.untraced_share(metric, growth) > LEAST_EXPLAINED
        )

    def _is_pool(self, growth: Growth) -> bool:
        """Whether pages are being taken that no block of malloc's has room for."""
        is_large = growth.amount >= verdict.LEAST_UNACCOUNTED_BYTES
        return is_large and not self.history.unwritten_bytes

    def _need(self) -> TraceRequest | None:
        """Untraced memory is traced too, once a look has not settled it, for its holder's line."""
        lengths = [
            growth.seconds
            for metric, growth in self._open.items()
            if metric.pools
            or metric.kind == "gpu"
            or metric in LAST_RESORTS
            or (metric is TOUCHED and (_Look(metric) in self._retries or self._is_pool(growth)))
            if growth.recurrences or growth.seconds >= STEPLESS_WAIT_SECONDS
        ]
        history, trace = self.history, self.history.trace
        if lengths or (trace and trace.has_promise(GPU if GPU in self._cases else HEAP)):
            return TraceRequest("growth", max(LONG_TRACE_SECONDS, 2 * max(lengths, default=0)))
        if not any(history.is_restless(metric) for metric in history.series if metric.pools):
            return None
        if history.has_recent_steps:
            return TraceRequest("doubt", SHORT_TRACE_SECONDS)
        return (
            TraceRequest("doubt", LONG_TRACE_SECONDS)
            if history.seconds >= STEPLESS_WAIT_SECONDS
            else None
        )


def _key(suspect: Suspect) -> _Look:
    return _Look(suspect.metric, suspect.measured.is_clear, bool(suspect.lines))
