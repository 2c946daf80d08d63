"""Repeats one call with nothing else running, which shows far smaller leaks, far sooner."""

from __future__ import annotations

import gc
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from leakwatch.analysis.leaks.judge import Judge
from leakwatch.analysis.leaks.metrics import ANONYMOUS, GPU, JUDGED, UNTRACED_GPU, Metric
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.analysis.leaks.verdict import confirmed
from leakwatch.analysis.merge import merge
from leakwatch.model.device_memory import DeviceReading
from leakwatch.model.readings import KIB, MIB, Inspection, Moment, Reading
from leakwatch.outputs import text
from leakwatch.outputs.shown import ShownReport
from leakwatch.probes.devices.counters import Counters, tracer_for
from leakwatch.probes.limitations import LIMITATION_NOTES
from leakwatch.probes.sampler import Sampler
from leakwatch.probes.tracemalloc_tracer import TracemallocTracer
from leakwatch.probes.tracer import Tracer
from leakwatch.probes.vitals import OwnVitals, Precision
from leakwatch.process.device_monitor import vitals_of
from leakwatch.process.devices import with_devices
from leakwatch.process.explain import describe_lines, with_lines
from leakwatch.process.inspector import inspect
from leakwatch.process.progress import Progress
from leakwatch.report import Finding, Node, Process, Report, Vitals
from leakwatch.run.publisher import Publisher
from leakwatch.settings import Settings
from leakwatch.support.background import BackgroundThread
from leakwatch.support.boundary import Boundary
from leakwatch.support.extension import AVAILABLE
from leakwatch.support.messages import wait_for_messages

ROUNDS, LEAST_ROUNDS = 24, 8
# The judge's clock runs by the round, so that a busy machine cannot bend the slope. The fewest
# rounds then last as long as the longest wait for a line.
SECONDS_PER_ROUND = 4.0
# A check ends early once it has provoked this much growth, or opened this many things.
MOST_BYTES, MOST_HANDLES = 192 * MIB, 96
# With nothing else running, far less growth can be told from noise, given finer samples.
LEAST_BYTES, LEAST_HANDLES, SAMPLE_BYTES = 96 * KIB, 3, 2 * KIB
# Growth that is already known from another call must be exceeded by this factor.
BEYOND_KNOWN = 1.4

METRICS = tuple(
    replace(each, least_amount=LEAST_HANDLES if each.is_count else LEAST_BYTES, least_per_second=0)
    for each in JUDGED
    if each.pools
)

# A device's counters are exact, so a few of its smallest blocks will do.
LEAST_DEVICE_BYTES = 4 * KIB

_Result = TypeVar("_Result")


class _Memory(NamedTuple):
    """The host's, or one device's."""

    judge: Judge
    tracer: Tracer | None
    first: DeviceReading | None = None  # of a device, as the check began

    def part_of(self, vitals: Vitals, devices: Sequence[DeviceReading]) -> Vitals:
        if self.first is None:
            return vitals
        now = next((each for each in devices if each.key == self.first.key), self.first)
        return vitals_of(now.device.allocated_bytes)

    def traced_bytes(self, suspect: Suspect) -> float:
        live = self.tracer.by_source(self.tracer.capture()) if self.tracer else {}
        return sum(live.get(source, 0) for source in suspect.sources)


def _for_device(metric: Metric) -> Judge:
    return Judge(
        bool(metric.pools), [replace(metric, least_amount=LEAST_DEVICE_BYTES, least_per_second=0)]
    )


class Checker:
    SECONDS = 4.0

    def __init__(
        self,
        settings: Settings,
        seconds: float,
        folder: Path | None,
        say: Callable[[str], object] = lambda line: None,
    ) -> None:
        self._settings, self._seconds, self._say = settings, seconds, say
        self._boundary = Boundary()
        self._host_vitals = partial(
            OwnVitals(self._boundary.attempt).read, None, Precision.AT_ANY_COST
        )
        self._counters = Counters(self._boundary.attempt)
        self._publisher = Publisher(folder, None, self._boundary) if folder else None
        self._tracer: Tracer = (
            Sampler(SAMPLE_BYTES) if AVAILABLE else TracemallocTracer(always=True)
        )
        self._progress = Progress()
        self._findings: list[Finding] = []
        self._notes = list(LIMITATION_NOTES)
        self._started = time.time()
        # It stays for the whole of a check, or the count of threads would flicker.
        self._is_checking = False
        self._thread = BackgroundThread(lambda: 60.0 if self._is_checking else None, math.inf)

    def check(
        self,
        name: str,
        call: Callable[[], object],
        settle: Callable[[], object] = lambda: None,
        includes: Callable[[], dict[str, float]] = dict,
    ) -> None:
        """`settle` frees what may rightly build up between calls. `includes` says how many of
        each call that was checked before go with one of these."""
        if not self._settings.enabled:
            return
        try:
            self._is_checking = True
            self._aside(lambda: self._publish("running"))
            self._say(f"checking {name} ...")
            first, began, calls = self._progress.step, time.monotonic(), self._warm_up(call)
            if gc.isenabled():  # or older garbage, freed later, would pass for growth given back
                gc.collect()
            self._aside(self._tracer.arm)
            found = self._repeat(call, calls, settle)
        finally:
            self._is_checking = False
            self._aside(self._tracer.disarm)
        found = [each for each in found if not self._is_known(each, includes())]
        for finding in found:
            number = len(self._findings) + 1
            detail = finding.holder_detail and replace(
                finding.holder_detail, entries_per_second=None
            )
            per_second = (
                (finding.per_step or 0) * (self._progress.step - first) / (time.monotonic() - began)
            )
            finding = replace(finding, per_second=per_second, holder_detail=detail)
            self._findings.append(confirmed(replace(finding, call=name, id=number)))
        leaks = [each for each in self._findings if each.call == name and each.verdict == "leak"]
        outcome = f"leaks {text.rate(leaks[:1])}" if leaks else "clean"
        self._say(f"  {name}: {outcome} ({self._progress.step - first:,} calls)")

    def skip(self, name: str, reason: str) -> None:
        self._notes.append(f"{name} was not checked: {reason}")

    def finish(self) -> Report:
        report = self._aside(lambda: self._publish("finished"))
        for finding in report.findings if self._settings.on_finding else ():
            self._settings.on_finding(finding)  # type: ignore[misc]
        return ShownReport.of(report, self._publisher.path if self._publisher else None)

    def _aside(self, measure: Callable[[], _Result]) -> _Result:
        """Probes catch errors, so they run on a thread of ours, where none can be the program's."""
        results: list[_Result] = []
        self._thread.submit(lambda: results.append(measure()))
        self._thread.wait()
        return results[0]

    def _read(self) -> tuple[Vitals, list[DeviceReading]]:
        vitals, devices = self._host_vitals(), self._counters.read()
        return with_devices(vitals, [each.device for each in devices]), devices

    def _vitals(self) -> Vitals:
        return self._read()[0]

    def _memories(self) -> list[_Memory]:
        memories = [_Memory(Judge(metrics=METRICS), self._tracer)]
        for counted in self._counters.read():
            if tracer := tracer_for(counted):
                tracer.arm()
            memories.append(_Memory(_for_device(GPU if tracer else UNTRACED_GPU), tracer, counted))
        return memories

    def _run(self, call: Callable[[], object], times: int) -> None:
        for _ in range(times):
            call()
        self._progress.step += times

    def _warm_up(self, call: Callable[[], object]) -> int:
        """Returns how many calls make a round that is within the time and the caps."""
        self._run(call, 1)
        before, began, done = self._aside(self._vitals), time.monotonic(), 0
        while True:
            self._run(call, done + 1)
            done = 2 * done + 1
            after = self._aside(self._vitals)
            load = max(_load(before, after), (time.monotonic() - began) / self._seconds)
            if load > 1 / 16:
                return max(1, int(done / load / ROUNDS))

    def _repeat(
        self, call: Callable[[], object], calls: int, settle: Callable[[], object]
    ) -> list[Finding]:
        memories, first = self._aside(self._memories), self._progress.step
        seen: list[Vitals] = []

        def now() -> Moment:
            rounds = (self._progress.step - first) // calls
            return Moment(rounds * SECONDS_PER_ROUND, self._progress.step, rounds)

        def take_reading() -> None:
            self._tracer.renew()
            traces = [
                it.tracer.by_source(it.tracer.capture()) if it.tracer else None for it in memories
            ]
            vitals, devices = self._read()
            seen.append(vitals)
            for memory, traced in zip(memories, traces, strict=True):
                sample_bytes = memory.tracer.sample_bytes if memory.tracer else 0
                memory.judge.add(
                    Reading(now(), memory.part_of(vitals, devices), traced, sample_bytes)
                )

        while len(seen) <= LEAST_ROUNDS or (len(seen) <= ROUNDS and _load(seen[0], seen[-1]) < 1):
            self._run(call, calls if seen else 0)
            self._aside(take_reading)
        suspects = self._aside(
            lambda: [(it, each) for it in memories for each in it.judge.review()]
        )
        traced = [self._aside(partial(it.traced_bytes, suspect)) for it, suspect in suspects]
        if suspects:
            settle()
            _clear_interpreter_caches()
        if suspects and gc.isenabled():
            gc.collect()
        settled = self._aside(self._read)
        for (memory, suspect), before in zip(suspects, traced, strict=True):
            # The interpreter keeps the pages of small objects, so only the trace shows that they
            # were freed, as those in its free lists and its cache of attribute names just were.
            if self._aside(partial(memory.traced_bytes, suspect)) < before / 2:
                continue
            values = memory.judge.history.series[suspect.metric].values
            if (suspect.metric.read(memory.part_of(*settled)) or 0) > (values[0] + values[-1]) / 2:
                tracer = memory.tracer or self._tracer
                found = self._inspect(suspect, tracer, lambda: self._run(call, calls), now)
                self._aside(partial(memory.judge.conclude, suspect, found))
        return [
            replace(it, device=memory.first.device.name if memory.first else None)
            for memory in memories
            for it in memory.judge.findings
        ]

    def _inspect(
        self,
        suspect: Suspect,
        tracer: Tracer,
        run_round: Callable[[], None],
        now: Callable[[], Moment],
    ) -> Inspection:
        described = self._aside(lambda: describe_lines([suspect], tracer))
        if not suspect.lines and suspect.metric.kind != "gpu":
            return described
        inspector, copied = self._aside(lambda: inspect(tracer, set(suspect.lines))), now()
        run_round()
        found = self._aside(lambda: inspector.look(copied, now(), conclusive=True))
        return with_lines(found, described)

    def _is_known(self, finding: Finding, includes: dict[str, float]) -> bool:
        known = sum(
            (each.per_step or 0) * includes.get(each.call or "", 0)
            for each in self._findings
            if each.kind == finding.kind and _place(each) == _place(finding)
        )
        return (finding.per_step or 0) < BEYOND_KNOWN * known

    def _publish(self, state: str) -> Report:
        verdict = "stable" if state == "finished" and self._progress.step else "undecided"
        process = Process(os.getpid(), "main", verdict=verdict, vitals=self._vitals())  # type: ignore[arg-type]
        findings = tuple(
            replace(each, pid=process.pid, process=process.name) for each in self._findings
        )
        part = Report(
            findings=findings, processes=(process,), notes=(*self._notes, *self._boundary.notes)
        )
        report = replace(
            merge([part], self._settings.ignore),
            nodes=(Node(None, host=socket.gethostname()),),
            state=state,  # type: ignore[arg-type]
            step=self._progress.step,
            started=self._started,
            updated=time.time(),
        )
        if self._publisher:
            self._publisher.publish(report, self._progress)
            self._publisher.wait()
        wait_for_messages()
        return report


def _clear_interpreter_caches() -> None:
    """That of attribute lookups keeps up to 4,096 names, which extensions make anew for each lookup."""
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()
    else:
        sys._clear_type_cache()


def _place(finding: Finding) -> object:
    return [(site.file, site.line) for site in finding.sites[:1]]


def _load(before: Vitals, after: Vitals) -> float:
    """The growth between two readings, as a share of the nearest cap."""
    return max(
        ((metric.read(after) or 0) - (metric.read(before) or 0))
        / (MOST_HANDLES if metric.is_count else MOST_BYTES)
        for metric in (*METRICS, ANONYMOUS, GPU)
    )
