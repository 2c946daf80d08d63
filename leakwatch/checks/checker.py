"""Repeats one call with nothing else running, which shows far smaller leaks, far sooner."""

from __future__ import annotations

import gc
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from leakwatch.analysis.leaks.judge import Judge
from leakwatch.analysis.leaks.metrics import ANONYMOUS, GPU, JUDGED, UNTRACED_GPU, Metric
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.analysis.leaks.verdict import confirmed
from leakwatch.analysis.merge import merge
from leakwatch.checks.entry_types import growth_by_type
from leakwatch.model.device_memory import DeviceReading
from leakwatch.model.heap import Paths
from leakwatch.model.readings import KIB, MIB, Inspection, Moment, Reading
from leakwatch.outputs import text
from leakwatch.outputs.shown import ShownReport
from leakwatch.probes.devices.counters import Counters, tracer_for
from leakwatch.probes.limitations import LIMITATION_NOTES
from leakwatch.probes.limits import read_limit
from leakwatch.probes.sampler import LEASE_SECONDS, Sampler
from leakwatch.probes.spare_memory import ROOM_SHARE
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
from leakwatch.support.buckets import Bucket
from leakwatch.support.extension import AVAILABLE
from leakwatch.support.messages import wait_for_messages

# A call is repeated in rounds of equal size, with a reading after each.
MOST_ROUNDS, LEAST_ROUNDS = 24, 8
# The judge is told that each round took this long, so that a busy machine cannot change a slope.
# The fewest rounds then last as long as the judge ever waits for the tracer to name a line.
SECONDS_PER_ROUND = 4.0
# A check ends early once it has caused this much growth, or this many threads or descriptors.
MOST_BYTES, MOST_HANDLES = 192 * MIB, 96
# With nothing else running, far less growth can be told from noise, given finer samples.
LEAST_BYTES, LEAST_HANDLES, SAMPLE_BYTES = 96 * KIB, 3, 2 * KIB
# A device's counters are exact, so a few of its smallest blocks will do.
LEAST_DEVICE_BYTES = 4 * KIB
# `step` sometimes calls `reset`. It has a leak of its own if it leaks this many times what those do.
BEYOND_INNER_CALLS = 1.4
# Another thread may never stop making garbage.
MOST_COLLECTIONS = 4


def _sensitive(metric: Metric, least_amount: int) -> Metric:
    return replace(metric, least_amount=least_amount, least_per_second=0)


METRICS = tuple(
    _sensitive(it, LEAST_HANDLES if it.is_count else LEAST_BYTES) for it in JUDGED if it.pools
)

_Result = TypeVar("_Result")


class _Memory(NamedTuple):
    """The host's memory or one device's, each with a judge of its own."""

    judge: Judge
    tracer: Tracer | None
    device: DeviceReading | None = None  # as the check began


class Checker:
    SECONDS = 4.0
    SAMPLER = Sampler
    # Kept in the class, where freezegun does not replace it. A frozen clock would never end a warm-up.
    now = staticmethod(time.monotonic)

    def __init__(
        self,
        settings: Settings,
        seconds: float,
        folder: Path | Bucket | None,
        say: Callable[[str], object] = lambda line: None,
    ) -> None:
        self._settings, self._seconds, self._say = settings, seconds, say
        self._boundary = Boundary()
        self._own_vitals = OwnVitals(self._boundary.attempt)
        self._counters = Counters(self._boundary.attempt)
        self._publisher = Publisher(folder, None, self._boundary) if folder else None
        self._tracer: Tracer = (
            self.SAMPLER(SAMPLE_BYTES, is_check=True)
            if AVAILABLE
            else TracemallocTracer(always=True)
        )
        self._progress = Progress()
        self._findings: list[Finding] = []
        self._paths_to: dict[str, list[Paths]] = {}  # the holders that grew, by name
        self._notes = list(LIMITATION_NOTES)
        self._started = time.time()
        # One thread stays for a whole check. New ones would show in the count of threads.
        self._is_checking = False
        self._thread = BackgroundThread(self._keep_tracing, math.inf)
        self._fills_capped_holder, self._is_complete = False, True
        self._has_room = True  # for several more rounds like the last, under the tightest limit

    def check(
        self,
        name: str,
        call: Callable[[], object],
        settle: Callable[[], object] = lambda: None,
        inner_calls: Callable[[], dict[str, float]] = dict,
    ) -> None:
        """`settle` frees what may rightly build up between calls, such as an episode's state.
        `inner_calls` says how often one `call` makes each of the calls that were checked before."""
        if not self._settings.enabled:
            return
        try:
            self._is_checking = True
            self._on_own_thread(lambda: self._publish("running"))
            self._say(f"checking {name} ...")
            first_step, began = self._progress.step, self.now()
            found = self._search(call, self._warm_up(call), settle)
        finally:
            self._is_checking = False
            self._on_own_thread(self._tracer.disarm)
        if not (found or self._has_room):
            self._is_complete = False
            self.skip(name, "memory would have run out before there was a verdict")
        calls, seconds = self._progress.step - first_step, self.now() - began
        for it in found:
            if not self._comes_from(inner_calls(), it):
                # The judge's rates by time are of its own clock, which runs by the round.
                per_second, number = (it.per_step or 0) * calls / seconds, len(self._findings) + 1
                detail = it.holder_detail and replace(it.holder_detail, entries_per_second=None)
                it = replace(it, call=name, id=number, per_second=per_second, holder_detail=detail)
                self._findings.append(
                    confirmed(self._on_own_thread(partial(self._with_types, it, calls)))
                )
        leaks = [each for each in self._findings if each.call == name and each.verdict == "leak"]
        outcome = f"leaks {text.rate(leaks[:1])}" if leaks else "clean"
        self._say(f"  {name}: {outcome} ({calls:,} calls)")

    def skip(self, name: str, reason: str) -> None:
        self._notes.append(f"{name} was not checked: {reason}")

    def finish(self) -> Report:
        report = self._on_own_thread(lambda: self._publish("finished"))
        for finding in report.findings if self._settings.on_finding else ():
            self._settings.on_finding(finding)  # type: ignore[misc]
        return ShownReport.of(report, self._publisher.path if self._publisher else None)

    def _keep_tracing(self) -> float | None:
        """One call may take longer than the sampler's lease."""
        if self._tracer.armed:
            self._tracer.renew()
        return LEASE_SECONDS / 2 if self._is_checking else None

    def _on_own_thread(self, measure: Callable[[], _Result]) -> _Result:
        """Probes catch errors, so they run on a thread of ours, where none can be the program's."""
        results: list[_Result] = []
        self._thread.submit(lambda: results.append(measure()))
        self._thread.wait()
        return results[0]

    def _vitals(self, devices: Iterable[DeviceReading] | None = None) -> Vitals:
        host = self._own_vitals.read(None, Precision.AT_ANY_COST)
        devices = self._counters.read() if devices is None else devices
        return with_devices(host, [each.device for each in devices])

    def _memories(self) -> list[_Memory]:
        """The host's comes first."""
        memories = [_Memory(Judge(metrics=METRICS), self._tracer)]
        for device in self._counters.read():
            if tracer := tracer_for(device):
                tracer.arm()
            metric = _sensitive(GPU if tracer else UNTRACED_GPU, LEAST_DEVICE_BYTES)
            memories.append(_Memory(Judge(bool(metric.pools), [metric]), tracer, device))
        return memories

    def _read(self, memories: Sequence[_Memory], moment: Moment) -> list[Reading]:
        self._tracer.renew()
        traces = [it.by_source(it.capture()) if it else None for _, it, _ in memories]
        devices = {each.key: each for each in self._counters.read()}
        readings = []
        for (_, tracer, device), traced in zip(memories, traces, strict=True):
            now = device and devices.get(device.key, device).device
            vitals = vitals_of(now.allocated_bytes) if now else self._vitals(devices.values())
            readings.append(Reading(moment, vitals, traced, tracer.sample_bytes if tracer else 0))
        return readings

    def _run(self, call: Callable[[], object], times: int) -> None:
        for _ in range(times):
            call()
        self._progress.step += times

    def _run_round(self, call: Callable[[], object], calls: int) -> None:
        before = self._on_own_thread(read_limit)
        self._run(call, calls)
        after = self._on_own_thread(read_limit)
        room = after.bytes - after.used_bytes
        self._has_room = after.used_bytes - before.used_bytes <= ROOM_SHARE * room

    def _warm_up(self, call: Callable[[], object]) -> int:
        """Returns how many calls a round may have. It measures twice, as a single pause or a single
        large allocation would leave too few calls to show a small leak."""
        self._run(call, 1)
        return max(self._calls_that_fit(call), self._calls_that_fit(call))

    def _calls_that_fit(self, call: Callable[[], object]) -> int:
        """How many a round may have, for all rounds to keep within the time and the caps."""
        before, began, done = self._on_own_thread(self._vitals), self.now(), 0
        while True:
            self._run(call, done + 1)
            done = 2 * done + 1
            grown = share_of_cap(before, self._on_own_thread(self._vitals))
            spent = max(grown, (self.now() - began) / self._seconds)
            if spent > 1 / 16:
                return max(1, int(done / spent / MOST_ROUNDS))

    def _search(
        self, call: Callable[[], object], calls_per_round: int, settle: Callable[[], object]
    ) -> list[Finding]:
        # Older garbage, freed later, would pass for growth given back. Freeing some can leave more.
        for _ in range(MOST_COLLECTIONS):
            if not (gc.isenabled() and gc.collect()):
                break
        self._on_own_thread(self._tracer.arm)
        found = self._find_growth(call, calls_per_round, settle)
        self._on_own_thread(self._tracer.disarm)
        return found

    def _find_growth(
        self, call: Callable[[], object], calls_per_round: int, settle: Callable[[], object]
    ) -> list[Finding]:
        memories, first_step = self._on_own_thread(self._memories), self._progress.step
        run_round = partial(self._run_round, call, calls_per_round)

        def now() -> Moment:
            rounds = (self._progress.step - first_step) // calls_per_round
            return Moment(rounds * SECONDS_PER_ROUND, self._progress.step, rounds)

        def tell_judges() -> list[Reading]:
            readings = self._read(memories, now())
            for memory, reading in zip(memories, readings, strict=True):
                memory.judge.add(reading)
            return readings

        first = last = self._on_own_thread(tell_judges)
        for rounds in range(1, MOST_ROUNDS + 1):
            run_round()
            last = self._on_own_thread(tell_judges)
            is_capped = share_of_cap(first[0].vitals, last[0].vitals) >= 1
            if (is_capped and rounds >= LEAST_ROUNDS) or not self._has_room:
                break
        suspects = self._on_own_thread(lambda: [memory.judge.review() for memory in memories])
        if any(suspects):
            settle()
            free_caches_and_garbage()
            settled = self._on_own_thread(lambda: self._read(memories, now()))
            for memory, own, *readings in zip(
                memories, suspects, first, last, settled, strict=True
            ):
                for suspect in (each for each in own if _has_stayed(each, *readings)):
                    found = self._inspect(suspect, memory.tracer or self._tracer, run_round, now)
                    self._on_own_thread(partial(memory.judge.conclude, suspect, found))
        return [
            replace(finding, device=memory.device.device.name if memory.device else None)
            for memory in memories
            for finding in memory.judge.findings
        ]

    def _inspect(
        self,
        suspect: Suspect,
        tracer: Tracer,
        run_round: Callable[[], None],
        now: Callable[[], Moment],
    ) -> Inspection:
        described = self._on_own_thread(lambda: describe_lines([suspect], tracer))
        if not suspect.lines and suspect.metric.kind != "gpu":
            return described
        inspector = self._on_own_thread(lambda: inspect(tracer, set(suspect.lines), now=now))
        run_round()
        found = self._on_own_thread(lambda: inspector.look(conclusive=True))
        self._paths_to |= inspector.paths_to
        self._fills_capped_holder |= any(holder.filled for holder in found.holders)
        return with_lines(found, described)

    def _with_types(self, finding: Finding, calls: int) -> Finding:
        detail, paths = finding.holder_detail, self._paths_to.get(finding.holder or "")
        if finding.verdict != "leak" or not (paths and detail):
            return finding
        measure = partial(growth_by_type, paths, detail, calls)
        return replace(finding, types=self._boundary.attempt("sizes by type", measure) or ())

    def _comes_from(self, inner_calls: dict[str, float], finding: Finding) -> bool:
        known = sum(
            (each.per_step or 0) * inner_calls.get(each.call or "", 0)
            for each in self._findings
            if each.kind == finding.kind and _place(each) == _place(finding)
        )
        return (finding.per_step or 0) < BEYOND_INNER_CALLS * known

    def _publish(self, state: str) -> Report:
        is_known = state == "finished" and self._progress.step and self._is_complete
        verdict = "stable" if is_known else "undecided"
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


def free_caches_and_garbage() -> None:
    """Python's attribute cache keeps up to 4,096 names, and extensions make one for each lookup."""
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()
    else:
        sys._clear_type_cache()
    if gc.isenabled():
        gc.collect()


def _has_stayed(suspect: Suspect, first: Reading, last: Reading, settled: Reading) -> bool:
    """Whether half of the growth is still there once all that can be freed has been."""
    at_first, at_last, left = (suspect.metric.read(it.vitals) or 0 for it in (first, last, settled))
    # Python keeps the pages of small objects, so only the trace shows that those were freed.
    traced, traced_left = (
        sum((it.traced or {}).get(each, 0) for each in suspect.sources) for it in (last, settled)
    )
    return left > (at_first + at_last) / 2 and traced_left >= traced / 2


def _place(finding: Finding) -> object:
    return [(site.file, site.line) for site in finding.sites[:1]]


def share_of_cap(before: Vitals, after: Vitals) -> float:
    """The growth between two readings, as a share of `MOST_BYTES` or `MOST_HANDLES`."""
    return max(
        ((metric.read(after) or 0) - (metric.read(before) or 0))
        / (MOST_HANDLES if metric.is_count else MOST_BYTES)
        for metric in (*METRICS, ANONYMOUS, GPU)
    )
