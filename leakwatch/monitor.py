"""The watch on one process: runs the probes that its judge asks for. It has no thread of its own."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Iterator
from dataclasses import replace

from leakwatch.analysis.judge import Judge
from leakwatch.boundary import Boundary
from leakwatch.explain import Explainer
from leakwatch.probes import procfs, vitals
from leakwatch.probes.abilities import LOST
from leakwatch.probes.extension import AVAILABLE
from leakwatch.probes.sampler import Sampler
from leakwatch.probes.snapshots import Snapshots
from leakwatch.probes.tracer import Tracer
from leakwatch.probes.vitals import Care, OwnVitals
from leakwatch.progress import Progress
from leakwatch.readings import LineStat, Moment, Reading
from leakwatch.report import Process, Report, Vitals

# Seconds between readings: while a young trace must answer quickly, and otherwise.
TRACING_SECONDS = 0.3
CALM_SECONDS = 1.0
YOUNG_TRACE_SECONDS = 40.0
# Readings are stretched, up to the longest wait, to cost no more than this share of a core.
CALM_SHARE = 0.001
TRACING_SHARE = 0.02
LONGEST_WAIT_SECONDS = 2.5
REVIEW_SECONDS = 0.8
# A longer gap between readings is a pause between calls, or a stopped process, not a slope.
LONGEST_GAP_SECONDS = 10.0
# The tracemalloc window that follows a new leak, for exact figures.
EXACT_WINDOW_SECONDS = 1.5

TRACING, SNAPSHOTS = "the trace", "tracemalloc's snapshots"
THINNED = "The sampler's table filled up and was thinned, so sites' bytes are less exact."


class Monitor:
    def __init__(
        self,
        progress: Progress,
        boundary: Boundary,
        is_main: bool,
        always: bool = False,
    ) -> None:
        self._boundary = boundary
        self.progress = progress
        self.children: int | None = None
        self.calm_share = CALM_SHARE
        self.vitals: Vitals | None = None
        self._is_main, self._always = is_main, always
        self._own_vitals = OwnVitals(boundary.attempt)
        self._snapshots = Snapshots(always)
        self._tracer: Tracer = Sampler() if AVAILABLE else self._snapshots
        # Training warms up at its start anyway, and a leak's first stairs are not missed.
        self._judge = Judge(trace_at_once=is_main and AVAILABLE)
        self._explainer = Explainer(self._judge, self._tracer, self._now, boundary.attempt)
        self._explaining: Iterator[None] | None = None
        self._random = random.Random()  # never the global one
        self._anchor = (time.monotonic(), progress, progress.step, progress.cycle, Moment(0.0))
        self._between_steps: tuple[int, Moment, Vitals, object] | None = None
        self._trace_number = 0
        self._next_reading = self._next_review = self._armed_at = self._window_end = 0.0
        self._cost_seconds = self._lent_seconds = 0.0  # the second on the training thread
        self._exact_for: set[int] = set()
        self._line_stats: list[LineStat] = []
        self._own_faults = 0

    def tick(self) -> float:
        """Does what is due, and returns the seconds until more is."""
        if time.monotonic() >= self._next_reading:
            began, self._lent_seconds = time.thread_time() - self._lent_seconds, 0.0
            self.read()
            self._review()
            cost = time.thread_time() - began
            self._cost_seconds += (cost - self._cost_seconds) / (8 if self._cost_seconds else 1)
            self._next_reading = time.monotonic() + self._wait()
            self._explain()
            self._boundary.attempt(TRACING, self._escalate)
            # Only now, or that reading would count the copy of the heap. And not among holes: on the
            # training thread, each of a reading's calls to malloc might sort 10,000 of them.
            if not self._own_vitals.has_many_holes:
                self.progress.due = self._measure_between_steps
        return max(self._next_reading - time.monotonic(), 0.0)

    def pause(self, keep_trace: bool) -> None:
        """Finishes an explanation under way."""
        self.progress.due = None
        self._explainer.hurry = True
        while self._explaining and not self._explainer.has_answered:
            self._explain()
        self._explainer.hurry = False
        self._snapshots.disarm()
        if not keep_trace:
            self.disarm()

    def disarm(self) -> None:
        self._explaining = None
        self._snapshots.disarm()
        self._tracer.disarm()
        self._judge.end_trace()
        self._trace_number += 1

    def take_line_stats(self) -> list[LineStat]:
        stats, self._line_stats = self._line_stats, []
        return stats

    @property
    def is_explaining(self) -> bool:
        return self._explaining is not None

    @property
    def has_findings(self) -> bool:
        return bool(self._judge.findings)

    @property
    def standing(self) -> object:
        """Changes when there is news that should not wait for the next report."""
        findings = [(each.id, each.kind, each.holder, each.active) for each in self._judge.findings]
        return self._judge.verdict, findings

    def report(self, role: str, index: int | None = None, command: str | None = None) -> Report:
        judge = self._judge
        process = Process(
            os.getpid(),
            role,
            index,
            command,
            verdict=judge.verdict,
            rules_out_per_second=judge.rules_out_per_second,
            growth_per_second=judge.growth_per_second,
            vitals=self.vitals,
            descriptor_limit=vitals.descriptor_limit(),
            own_faults=self._own_faults,
        )
        findings = (replace(each, pid=process.pid, process=process.name) for each in judge.findings)
        thinned = isinstance(self._tracer, Sampler) and self._tracer.thinned
        notes = (*LOST, *[THINNED] * thinned, *self._own_vitals.notes, *self._boundary.notes)
        return Report(findings=tuple(findings), processes=(process,), notes=notes)

    def _now(self) -> Moment:
        """On clocks that never jump, whichever adapter is counting."""
        when, source, step, cycle, then = self._anchor
        elapsed = min(time.monotonic() - when, LONGEST_GAP_SECONDS)
        return Moment(
            then.seconds + elapsed,
            then.step + max(source.step - step, 0),
            then.cycle + max(source.cycle - cycle, 0),
        )

    def set_progress(self, progress: Progress) -> None:
        """Counts on from here, with another adapter's steps."""
        self.progress.due, self.progress = None, progress
        self._anchor = (time.monotonic(), progress, progress.step, progress.cycle, self._now())

    def _measure(self) -> tuple[int, Moment, Vitals, object]:
        number, care = self._trace_number, Care.GLANCE if self._is_one_of_many else Care.ROUGH
        if self._tracer.armed or self.has_findings:
            care = Care.EXACT
        captured = self._tracer.capture() if self._tracer.armed else None
        return number, self._now(), self._own_vitals.read(self.children, care), captured

    @property
    def _is_one_of_many(self) -> bool:
        return self.calm_share < CALM_SHARE / 4

    def _measure_between_steps(self) -> None:
        with self._boundary:
            began = time.thread_time()
            self._between_steps = self._measure()
            self._lent_seconds = time.thread_time() - began

    def read(self) -> None:
        progress = self.progress
        progress.due = None
        taken, self._between_steps = self._between_steps, None
        if self._always and not self._snapshots.armed:
            self._boundary.attempt(SNAPSHOTS, self._snapshots.arm)
        # One that was being taken during the last reading may be older than that.
        if (
            not taken
            or taken[0] != self._trace_number
            or taken[1].seconds <= self._anchor[-1].seconds
        ):
            taken = self._measure()
        self._anchor = (time.monotonic(), progress, progress.step, progress.cycle, self._now())
        _, moment, self.vitals, captured = taken
        attempt, traced = self._boundary.attempt, None
        if self._is_tracing:
            traced = attempt("the traced lines", lambda: self._tracer.by_source(captured))
        if self._snapshots.armed:
            if self._tracer is not self._snapshots or traced is None:
                attempt(SNAPSHOTS, lambda: self._snapshots.by_source(None))
            self._line_stats = self._snapshots.top_lines()
        self._judge.counts_steps = progress.counts_steps
        self._judge.add(Reading(moment, self.vitals, traced, self._tracer.sample_bytes))

    @property
    def _is_tracing(self) -> bool:
        return self._tracer.armed and self._armed_at > 0

    def _review(self) -> None:
        if time.monotonic() < self._next_review:
            return
        self._next_review = time.monotonic() + REVIEW_SECONDS
        suspects = self._judge.review()
        if suspects and not (self._explaining and not self._explainer.has_answered):
            self._explaining = self._explainer.explain(suspects)

    def _explain(self) -> None:
        explaining, self._explaining = self._explaining, None
        if explaining is None:
            return
        faults = procfs.count_thread_faults()
        if next(explaining, explaining) is None:  # it has yielded, and is not over
            self._explaining = explaining
        self._own_faults += procfs.count_thread_faults() - faults

    def _escalate(self) -> None:
        tracer, now = self._tracer, time.monotonic()
        if tracer is not self._snapshots and not self._always:
            self._boundary.attempt(SNAPSHOTS, lambda: self._time_exact_window(now))
        wanted = self._judge.wants_trace or (self._is_tracing and self.is_explaining)
        if self._is_tracing and not (tracer.renew() and (wanted or now < self._window_end)):
            if tracer is not self._snapshots or not self._always:
                self.disarm()
            self._armed_at = 0.0
        if wanted and not self._is_tracing:
            self._judge.end_trace()
            tracer.arm()
            self._trace_number += 1  # only now: a reading taken meanwhile belongs to no trace
            self._armed_at = self._next_reading = now

    def _time_exact_window(self, now: float) -> None:
        if self._snapshots.armed and now >= self._window_end:
            self._snapshots.disarm()
        leaks = {each.id for each in self._judge.findings if each.verdict == "leak" and each.sites}
        if self._is_main and leaks - self._exact_for and not self.is_explaining:
            self._exact_for = leaks
            if self._snapshots.is_affordable:
                self._snapshots.arm()
                self._window_end = now + EXACT_WINDOW_SECONDS

    def _wait(self) -> float:
        young = self._is_tracing and time.monotonic() - self._armed_at < YOUNG_TRACE_SECONDS
        hurried = young or self.is_explaining or (self._snapshots.armed and not self._always)
        least = TRACING_SECONDS if hurried else CALM_SECONDS
        share = TRACING_SHARE if self._is_tracing else self.calm_share
        is_one_of_many = self._is_one_of_many and not self._is_tracing
        longest = CALM_SECONDS if hurried else LONGEST_WAIT_SECONDS * (1 + is_one_of_many)
        # Uneven gaps keep the readings from beating against a cycle of the training.
        return min(max(least, self._cost_seconds / share), longest) * self._random.uniform(
            0.75, 1.25
        )
