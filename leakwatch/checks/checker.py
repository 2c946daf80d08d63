"""Repeats one call with nothing else running, which shows far smaller leaks, far sooner."""

from __future__ import annotations

import gc
import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from leakwatch.analysis import accounts, diagnosis, unattributed
from leakwatch.analysis.accounts import Account
from leakwatch.analysis.attribution import Suspect, Trace
from leakwatch.analysis.merge import merge
from leakwatch.analysis.trend import rise_of
from leakwatch.boundary import Boundary
from leakwatch.explain import describe_lines, with_lines
from leakwatch.inspector import inspect
from leakwatch.messages import wait_for_messages
from leakwatch.outputs import text
from leakwatch.outputs.shown import ShownReport
from leakwatch.probes.abilities import LOST
from leakwatch.probes.extension import AVAILABLE
from leakwatch.probes.sampler import Sampler
from leakwatch.probes.snapshots import Snapshots
from leakwatch.probes.tracer import Tracer
from leakwatch.probes.vitals import Care, OwnVitals
from leakwatch.progress import Progress
from leakwatch.publisher import Publisher
from leakwatch.readings import KIB, MIB, Moment, Reading, Source
from leakwatch.report import COUNTED_KINDS, Finding, Node, Process, Report, Vitals
from leakwatch.settings import Settings

ROUNDS = 24
LEAST_ROUNDS = 8
# A check ends early once it has provoked this much growth, or opened this many things.
MOST_BYTES = 192 * MIB
MOST_HANDLES = 96
SAMPLE_BYTES = 8 * KIB
# Growth that is already known from another call must be exceeded by this factor.
BEYOND_KNOWN = 1.4

ACCOUNTS = tuple(
    replace(each, least_amount=6 if each.kind in COUNTED_KINDS else 192 * KIB, least_per_second=0)
    for each in accounts.TRACED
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
        self._vitals = partial(OwnVitals(self._boundary.attempt).read, None, Care.AT_ANY_COST)
        self._publisher = Publisher(folder, None, self._boundary) if folder else None
        self._tracer: Tracer = Sampler(SAMPLE_BYTES) if AVAILABLE else Snapshots(always=True)
        self._progress = Progress()
        self._findings: list[Finding] = []
        self._notes = list(LOST)
        self._started = time.time()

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
        self._publish("running")
        self._say(f"checking {name} ...")
        first, began, calls = self._progress.step, time.monotonic(), self._warm_up(call)
        if gc.isenabled():  # or older garbage, freed later, would pass for growth given back
            gc.collect()
        self._tracer.arm()
        try:
            found = self._repeat(call, calls, settle)
        finally:
            self._tracer.disarm()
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
            self._findings.append(replace(finding, call=name, confidence="confirmed", id=number))
        leaks = [each for each in self._findings if each.call == name and each.verdict == "leak"]
        outcome = f"leaks {text.rate(leaks[:1])}" if leaks else "clean"
        self._say(f"  {name}: {outcome} ({self._progress.step - first:,} calls)")

    def skip(self, name: str, reason: str) -> None:
        self._notes.append(f"{name} was not checked: {reason}")

    def finish(self) -> Report:
        report = self._publish("finished")
        for finding in report.findings if self._settings.on_finding else ():
            self._settings.on_finding(finding)  # type: ignore[misc]
        return ShownReport.of(report, self._publisher.path if self._publisher else None)

    def _run(self, call: Callable[[], object], times: int) -> None:
        for _ in range(times):
            call()
        self._progress.step += times

    def _warm_up(self, call: Callable[[], object]) -> int:
        """Returns how many calls make a round that is within the time and the caps."""
        self._run(call, 1)
        before, began, done = self._vitals(), time.monotonic(), 0
        while True:
            self._run(call, done + 1)
            done = 2 * done + 1
            load = max(_load(before, self._vitals()), (time.monotonic() - began) / self._seconds)
            if load > 1 / 16:
                return max(1, int(done / load / ROUNDS))

    def _repeat(
        self, call: Callable[[], object], calls: int, settle: Callable[[], object]
    ) -> list[Finding]:
        trace, readings = Trace(ACCOUNTS), list[Reading]()

        def now() -> Moment:
            """On a clock of rounds, so that a busy machine cannot bend the slope."""
            return Moment(self._progress.step / calls, self._progress.step)

        while len(readings) <= LEAST_ROUNDS or (
            len(readings) <= ROUNDS and _load(readings[0].vitals, readings[-1].vitals) < 1
        ):
            self._run(call, calls if readings else 0)
            self._tracer.renew()
            traced = self._tracer.by_source(self._tracer.capture())
            reading = Reading(
                now(), _without_own(self._vitals(), traced), traced, self._tracer.sample_bytes
            )
            trace.add(reading)
            readings.append(replace(reading, traced=None))
        suspects = [each for account in ACCOUNTS if (each := _suspect(account, trace, readings))]
        if not suspects:
            return []
        settle()
        if gc.isenabled():
            gc.collect()
        settled, findings = self._vitals(), []
        for suspect in suspects:
            halfway = suspect.measured.start_level + suspect.measured.amount / 2
            if (suspect.account.read(settled) or 0) > halfway:
                findings += self._explain(suspect, lambda: self._run(call, calls), now)
        return findings

    def _explain(
        self, suspect: Suspect, run_round: Callable[[], None], now: Callable[[], Moment]
    ) -> list[Finding]:
        described = describe_lines([suspect], self._tracer)
        if not suspect.lines:
            return [each.finding for each in unattributed.diagnose(suspect, described)]
        inspector, copied = inspect(self._tracer, set(suspect.lines)), now()
        run_round()
        found = inspector.look(copied, now(), conclusive=True)
        diagnoses = diagnosis.diagnose(suspect, with_lines(found, described))
        return [each.finding for each in diagnoses]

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
            self._publisher.publish(report, self._progress, None)
            self._publisher.wait()
        wait_for_messages()
        return report


def _place(finding: Finding) -> object:
    return [(site.file, site.line) for site in finding.sites[:1]]


def _without_own(seen: Vitals, traced: Mapping[Source, float]) -> Vitals:
    """At this scale the readings themselves, and a late import, would look like growth."""
    own = sum(
        amount
        for source, amount in traced.items()
        if source.phase == "import" and source.pool in accounts.HEAP.pools
    )
    return replace(seen, heap_bytes=(seen.heap_bytes or 0) - round(own))


def _load(before: Vitals, after: Vitals) -> float:
    """The growth between two readings, as a share of the nearest cap."""
    return max(
        ((account.read(after) or 0) - (account.read(before) or 0))
        / (MOST_HANDLES if account.kind in COUNTED_KINDS else MOST_BYTES)
        for account in (*ACCOUNTS, accounts.ANONYMOUS)
    )


def _suspect(account: Account, trace: Trace, readings: list[Reading]) -> Suspect | None:
    if suspect := trace.suspect(account, trace.seconds, None, counts_steps=True):
        return suspect
    # With no line to show for it, growth must be as large as in a training run.
    rise = rise_of(
        [each.moment for each in readings], [account.read(each.vitals) or 0 for each in readings]
    )
    in_bytes = account.kind not in COUNTED_KINDS
    is_resident = readings[-1].vitals.anonymous_bytes - readings[0].vitals.anonymous_bytes > (
        rise.amount / 4 if rise else 0
    )
    least = accounts.HEAP.least_amount if in_bytes else account.least_amount
    if rise and rise.clean and rise.amount >= least and (is_resident or not in_bytes):
        return Suspect(account, rise)
    return None
