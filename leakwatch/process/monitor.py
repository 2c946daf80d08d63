"""Watches one process by running the probes that its state calls for. It has no thread of its own."""

from __future__ import annotations

import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from leakwatch.analysis.leaks import verdict
from leakwatch.analysis.leaks.judge import Judge
from leakwatch.analysis.roster import relabel
from leakwatch.analysis.usage.level import level_of
from leakwatch.model.readings import MIB, LineStat, Moment, Reading
from leakwatch.probes import procfs, recorder, vitals, worker_count
from leakwatch.probes.allocators import is_malloc_glibcs
from leakwatch.probes.limitations import LIMITATION_NOTES
from leakwatch.probes.liveness import own_identity
from leakwatch.probes.sampler import Sampler
from leakwatch.probes.tracemalloc_tracer import TracemallocTracer
from leakwatch.probes.tracer import Tracer
from leakwatch.probes.vitals import OwnVitals, Precision
from leakwatch.process.devices import CapturedDevice, Devices, with_devices
from leakwatch.process.explain import COPY_BURST_SECONDS, COPY_SHARE, Explainer
from leakwatch.process.heights import Heights
from leakwatch.process.leak_detector import LeakDetector
from leakwatch.process.progress import Progress, RunClock
from leakwatch.process.recording import new_judge
from leakwatch.process.states import CALM_SECONDS, State, first_readings_seconds
from leakwatch.process.usage import ProcessAccounts
from leakwatch.report import Finding, Process, Report, Verdict, Vitals
from leakwatch.support.background import Sleeper
from leakwatch.support.boundary import Boundary
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic
from leakwatch.support.extension import AVAILABLE, native

# Readings are spaced out, up to a limit, so that they cost no more than this share of a core.
CALM_SHARE, TRACING_SHARE = 0.001, 0.02
# A step waits this long at most for a reading, which as a rule takes less than a millisecond.
READING_PATIENCE_SECONDS = 1.0
# After a new leak is found, tracemalloc runs for this long to give exact figures.
EXACT_WINDOW_SECONDS = 1.5
# With less free memory than this, the tracer's own tables could make the run fail.
ROOM_FOR_TRACE_BYTES, ROOM_FOR_SNAPSHOTS_BYTES = 32 * MIB, 128 * MIB

TRACING, SNAPSHOTS = "the trace", "tracemalloc's snapshots"
KERNEL, PEAK, DEVICE_PEAKS = "the kernel's figures", "the peak", "the GPU's peaks"
USAGE = "the account of what takes the memory"
THINNED = "The sampler's table filled up and was thinned, so sites' bytes are less exact."
NO_UNWINDING = (
    "This system does not allow process_vm_readv, by which native stacks are read safely, so each has "
    "only the function that called the allocator."
)


class _Measured(NamedTuple):
    trace_number: int
    moment: Moment
    vitals: Vitals
    captured: object
    devices: list[CapturedDevice]


def _in_use(figures: Vitals) -> int:
    return (figures.heap_bytes or 0) + (figures.mapping_bytes or 0)


class Monitor:
    def __init__(
        self,
        progress: Progress,
        boundary: Boundary,
        is_main: bool,
        always: bool = False,
        sleeper: Sleeper | None = None,
    ) -> None:
        """The thread that calls `tick` sleeps in `sleeper`, where it takes readings between two steps."""
        self.sleeper = sleeper or Sleeper()
        self.clock = RunClock(progress)
        self.new_child_count: int | None = None  # each goes into one reading
        self.calm_share = CALM_SHARE
        self.vitals: Vitals | None = None
        self.heights = Heights()
        self.line_stats: list[LineStat] = []  # from a tracemalloc snapshot not yet published
        self._boundary, self._is_main, self._always = boundary, is_main, always
        self._own_vitals = OwnVitals(boundary.attempt)
        self._tracemalloc = TracemallocTracer(always)
        self._tracer: Tracer = Sampler() if AVAILABLE else self._tracemalloc
        self._judge = new_judge(f"inside-{os.getpid()}")
        self._copies = Budget(COPY_SHARE, COPY_BURST_SECONDS)
        self._host = LeakDetector(self._judge, self._new_explainer(self._judge, None))
        self.devices = Devices(boundary.attempt, self._new_explainer)
        self._accounts = ProcessAccounts(self.devices)
        self._random = random.Random()  # so that the program's seed is left alone
        self._between_steps: _Measured | None = None
        self._is_tracing, self._trace_number = False, 0
        self._read_at = -1.0  # on the run's clock
        self._next_reading = self._window_end = 0.0
        self._cost_seconds = self._between_steps_seconds = 0.0
        self._exact_for: set[int] = set()
        self._own_faults = 0
        self._is_first_call, self._has_stepped_on_a_device = True, False
        self._is_new_call = False  # a watched call has begun since the last reading

    def _new_explainer(self, judge: Judge, tracer: Tracer | None) -> Explainer:
        return Explainer(
            judge, tracer or self._tracer, self.clock.now, self._boundary.attempt, self._copies
        )

    @property
    def _detectors(self) -> list[LeakDetector]:
        return [self._host, *self.devices.detectors]

    @property
    def findings(self) -> list[Finding]:
        return [*self._judge.findings, *self.devices.findings]

    @property
    def _verdict(self) -> Verdict:
        devices = [each.judge.verdict for each in self.devices.detectors]
        return verdict.unless_rising(
            verdict.with_devices(self._judge.verdict, devices), self._is_rising
        )

    @property
    def progress(self) -> Progress:
        return self.clock.progress

    @property
    def is_explaining(self) -> bool:
        return any(each.is_explaining for each in self._detectors)

    @property
    def has_findings(self) -> bool:
        return bool(self.findings)

    @property
    def findings_signature(self) -> object:
        """A value that changes when the verdict or a finding does, which calls for a report at once."""
        findings = [(f.id, f.verdict, f.kind, f.holder, f.active) for f in self.findings]
        return self._verdict, self._is_rising, findings

    @property
    def peaks_signature(self) -> object:
        """A value that changes when a peak has a new explanation, or a request an answer."""
        return self.heights.recorded_peak_bytes, self.devices.peak_versions, self._accounts.request

    @property
    def _is_rising(self) -> bool:
        return any(each.judge.is_rising for each in self._detectors)

    @property
    def has_unread_first_step(self) -> bool:
        return self._between_steps is not None and not self._judge.history.now.step

    def set_room(self, room_bytes: int | None) -> None:
        """Sets this process's share of the memory that is left under the run's limit."""
        for detector in self._detectors:
            detector.explainer.room_bytes = room_bytes

    def _has_room(self, needed_bytes: int) -> bool:
        room = self._host.explainer.room_bytes
        return room is None or room >= needed_bytes

    def tick(self) -> float:
        """Does the work that is due, and returns the seconds until more is due."""
        if monotonic() >= self._next_reading or self.has_unread_first_step:
            began = time.thread_time() - self._between_steps_seconds
            self._between_steps_seconds = 0.0
            self.read()
            self._host.review(self._read_at)
            self.devices.review(self._read_at)
            cost = time.thread_time() - began
            self._cost_seconds += (cost - self._cost_seconds) / (8 if self._cost_seconds else 1)
            self._advance()
            self._next_reading = monotonic() + self._wait()
            self._boundary.attempt(TRACING, self._arm_as_wanted)
            self.devices.arm_as_wanted()
            recorder.search_new_libraries()
            # Ask for the next reading only now, or it would count the heap copy. Do not ask if the
            # heap has many free blocks: training would wait while each of our mallocs sorts 10,000.
            if not self._own_vitals.has_many_free_blocks:
                self.progress.request_reading = self._wait_for_reading
        return max(self._next_reading - monotonic(), 0.0)

    def pause(self, keep_trace: bool) -> None:
        """Called when a watched call, such as `fit`, ends. Finishes any running explanation."""
        self.progress.request_reading = None
        if self._between_steps:
            self.read()
        for detector in self._detectors:
            detector.finish()
        self._tracemalloc.disarm()
        self._boundary.attempt(DEVICE_PEAKS, partial(self.devices.finish, self._step))
        self.clock.pause()
        if not keep_trace:
            self.disarm()
        self._is_first_call, self._is_new_call = False, True

    def forget_sawtooth(self) -> None:
        """Called when different work begins, for which the earlier sawtooth says nothing."""
        for detector in self._detectors:
            for series in detector.judge.history.series.values():
                series.forget_sawtooth()

    def renew_trace(self) -> bool:
        """Keeps the trace alive between two watched calls. Returns False if there is no trace."""
        return self._tracer.armed and self._tracer.renew()

    def disarm(self) -> None:
        self.devices.disarm()
        self._end_trace()

    def _end_trace(self) -> None:
        self._is_tracing = False
        self._tracemalloc.disarm()
        self._tracer.disarm()
        self._host.end_trace()
        self._trace_number += 1

    def report(self, role: str, index: int | None = None, command: str | None = None) -> Report:
        judge = self._judge
        growth_per_second, growing_seconds = judge.history.measured_growth()
        process = Process(
            os.getpid(),
            role,
            index,
            command,
            verdict=self._verdict,
            rules_out_per_second=judge.rules_out_per_second,
            growth_per_second=growth_per_second,
            growing_seconds=growing_seconds,
            vitals=self.vitals,
            descriptor_limit=vitals.descriptor_limit(),
            own_faults=self._own_faults,
            devices=self.devices.figures,
            identity=own_identity(),
            rising=self._is_rising,
            gained_bytes=max(round(judge.history.floor_gain), 0) if judge.history.series else None,
            level_bytes=level_of(judge.history),
            most_workers=worker_count.most(),
        )
        current = (*map(self._host.explainer.up_to_date, judge.findings), *self.devices.findings)
        findings = (replace(each, pid=process.pid, process=process.name) for each in current)
        thinned = isinstance(self._tracer, Sampler) and self._tracer.thinned
        notes = (
            *LIMITATION_NOTES,
            *self._tracemalloc.notes,
            *[THINNED] * thinned,
            *[NO_UNWINDING] * (AVAILABLE and not native.can_unwind()),
            *self._own_vitals.notes,
            *self.devices.notes,
            *self._boundary.notes,
        )
        peaks = self.heights.peaks(
            process.pid, process.name, judge.findings, self._accounts.older_holders
        )
        peaks += tuple(self.devices.peaks(process.pid, process.name))
        usage = self._accounts.entries
        return relabel(
            Report(
                findings=tuple(findings),
                processes=(process,),
                notes=notes,
                peaks=peaks,
                usage=usage,
            )
        )

    def answer(self, request: int) -> None:
        """Takes an account of what takes the memory, unless that request has had one."""
        if request > self._accounts.request:
            self._read_device_peaks()  # which notices a device that is new since the last reading
            self._take_account(partial(self._accounts.answer, request))

    def account_if_due(self) -> None:
        self._take_account(self._accounts.look_if_due)

    def account_for_older(self) -> None:
        self._take_account(self._accounts.look_for_older_holders)

    def account_at_end(self) -> None:
        def look(step: int | None, last: Vitals, room: int | None) -> None:
            now = self._own_vitals.read(None, Precision.EXACT)
            freed = _in_use(last) - _in_use(now)
            now = replace(now, imported_bytes=last.imported_bytes)
            self.heights.add(step, now)
            self._accounts.look_at_end(step, now, room, freed, self.heights.peak_record)

        self._take_account(look)

    def _take_account(self, take: Callable[[int | None, Vitals, int | None], None]) -> None:
        if self.vitals:
            faults = procfs.count_thread_faults()
            room = self._host.explainer.room_bytes
            self._boundary.attempt(USAGE, partial(take, self._step, self.vitals, room))
            self._own_faults += procfs.count_thread_faults() - faults

    def read_peak(self) -> None:
        """Refreshes the kernel's figures for a report, as they may have jumped since the last reading."""
        self._read_device_peaks()
        now = self._boundary.attempt(KERNEL, lambda: vitals.read_other(os.getpid()))
        if self.vitals and now:
            self.vitals = figures = vitals.refreshed(self.vitals, now)
            self._boundary.attempt(PEAK, lambda: self.heights.add(self._step, figures))

    def _read_device_peaks(self, cannot_wait: bool = False) -> None:
        read = partial(self.devices.read_peaks, self._step, cannot_wait)
        self._boundary.attempt(DEVICE_PEAKS, read)

    @property
    def _step(self) -> int | None:
        return self.progress.step if self.progress.counts_steps else None

    def read(self) -> None:
        self.progress.request_reading = None
        taken, self._between_steps = self._between_steps, None
        if self._always and not self._tracemalloc.armed:
            self._boundary.attempt(SNAPSHOTS, self._tracemalloc.arm)
        is_usable = taken and taken.trace_number == self._trace_number
        is_between_steps = bool(taken and is_usable and taken.moment.seconds > self._read_at)
        if not (taken and is_between_steps):
            taken = self._measure()
        # Only the first call has a start-up, which ends when the step count is set back.
        was_set_back = self.clock.mark() and self._is_first_call
        self._read_at = self.clock.now().seconds
        children = taken.vitals.children
        if children is None and self.vitals:  # reports show the last count
            children = self.vitals.children
        self.vitals = with_devices(taken.vitals, [each.reading.device for each in taken.devices])
        attempt, traced, modules = self._boundary.attempt, None, len(sys.modules)
        imported = attempt(PEAK, partial(self.heights.imported_bytes, modules, taken.vitals))
        self.vitals = replace(self.vitals, imported_bytes=imported, children=children)
        if self._is_tracing and self._tracer.armed:
            traced = attempt("the traced lines", lambda: self._tracer.by_source(taken.captured))
        if self._tracemalloc.armed:
            if self._tracer is not self._tracemalloc or traced is None:
                attempt(SNAPSHOTS, lambda: self._tracemalloc.by_source(None))
            self.line_stats = self._tracemalloc.top_lines()
        reading = Reading(taken.moment, taken.vitals, traced, self._tracer.sample_bytes)
        reading = replace(
            reading,
            is_fresh_start=was_set_back,
            is_between_steps=is_between_steps,
            room_bytes=self._host.explainer.room_bytes,
            modules=modules,
            has_other_allocator=not is_malloc_glibcs(),
        )
        self._judge.add(reading)
        self.devices.add(
            taken.devices, reading, self._step, reading.moment.step + self.progress.stop_checks
        )
        for detector in self._detectors if self._is_new_call else ():
            attempt(
                TRACING, partial(detector.explainer.survivors.note_call, detector.judge.history)
            )
        self._is_new_call = False

    def _measure(self) -> _Measured:
        number = self._trace_number
        precision = Precision.MINIMAL if self._is_one_of_many_workers else Precision.ROUGH
        if self._tracer.armed or self._judge.findings:
            precision = Precision.TRACING if self._is_tracing else Precision.EXACT
        captured = self._tracer.capture() if self._tracer.armed else None
        devices = self.devices.measure()
        children, self.new_child_count = self.new_child_count, None
        moment, figures = self.clock.now(), self._own_vitals.read(children, precision)
        return _Measured(number, moment, figures, captured, devices)

    @property
    def _is_one_of_many_workers(self) -> bool:
        return self.calm_share < CALM_SHARE / 4

    def _wait_for_reading(self) -> None:
        """Runs on the training thread. If the watch's thread is busy, a later step asks again."""
        self.progress.work = native.hash_stack() if AVAILABLE else 0
        self.sleeper.call_if_asleep(self._measure_between_steps, READING_PATIENCE_SECONDS)

    def _measure_between_steps(self) -> None:
        if self.progress.request_reading is None:  # another thread asked first
            return
        self.progress.request_reading = None
        with self._boundary:
            began = time.thread_time()
            self._between_steps = self._measure()
            self._between_steps_seconds = time.thread_time() - began
            # A short run's model may be gone by the next reading, and with it the modules' names.
            if self._between_steps.devices and not self._has_stepped_on_a_device:
                self._has_stepped_on_a_device = True
                self._read_device_peaks(cannot_wait=True)

    def _advance(self) -> None:
        faults = procfs.count_thread_faults()
        for detector in self.devices.detectors:
            detector.advance(self._read_at)
        self._host.advance(self._read_at, self.devices.need_of_the_hosts_trace)
        self._own_faults += procfs.count_thread_faults() - faults

    def _arm_as_wanted(self) -> None:
        tracer, now = self._tracer, monotonic()
        if tracer is not self._tracemalloc and not self._always:
            self._boundary.attempt(SNAPSHOTS, lambda: self._time_exact_window(now))
        is_wanted = self._host.wants_trace
        is_kept = is_wanted or now < self._window_end
        if self._is_tracing and not (tracer.armed and tracer.renew() and is_kept):
            if tracer is not self._tracemalloc or not self._always:
                self._end_trace()
            self._is_tracing = False
        if is_wanted and not self._is_tracing and self._has_room(ROOM_FOR_TRACE_BYTES):
            self._judge.history.trace = None
            tracer.arm()
            self._trace_number += 1  # only now, so that a reading taken meanwhile is discarded
            self._is_tracing, self._next_reading = True, now

    def _time_exact_window(self, now: float) -> None:
        if self._tracemalloc.armed and now >= self._window_end:
            self._tracemalloc.disarm()
        leaks = {each.id for each in self._judge.findings if each.verdict == "leak" and each.sites}
        if self._is_main and leaks - self._exact_for and not self.is_explaining:
            self._exact_for = leaks
            if self._tracemalloc.is_affordable and self._has_room(ROOM_FOR_SNAPSHOTS_BYTES):
                self._tracemalloc.arm()
                self._window_end = self._next_reading = now + EXACT_WINDOW_SECONDS

    def _wait(self) -> float:
        states = [each.schedule for each in self._detectors]
        share = (
            self.calm_share if all(each.state is State.CALM for each in states) else TRACING_SHARE
        )
        least = min(each.reading_seconds(self._read_at) for each in states)
        if self._is_main and self.progress.counts_steps:
            least = min(least, first_readings_seconds(self._judge.history.seconds))
        longest = min(3 * least, CALM_SECONDS) * (1 + self._is_one_of_many_workers)
        wait = min(max(least, self._cost_seconds / share), longest)
        # Random gaps keep the readings from falling into step with a cycle of the training.
        return wait * self._random.uniform(0.75, 1.25)
