"""The watch inside an actor of a driver's job. `ray_job.py` is the driver's end.

The driver keeps its clock in Ray's store, and a request for each actor that it wants to hear from.
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from leakwatch.analysis.merge import relabel
from leakwatch.attach import entry
from leakwatch.model.flight import Holdings
from leakwatch.probes import recorder
from leakwatch.process import agent
from leakwatch.process.monitor import Monitor
from leakwatch.report import Finding, Report
from leakwatch.support import background
from leakwatch.support.boundary import Boundary
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.transports import ray_actors
from leakwatch.transports.ray import ticket
from leakwatch.transports.ray.store import CALL_SECONDS, call_period, own_node, store
from leakwatch.transports.spool import Clock, find_ancestors_spool

ACTOR = "actor"  # the role of one that leaves its name to the driver
# Reports that have no news are spaced so that the driver reads about this many a second.
QUIET_REPORTS_PER_SECOND = 10
# A detached actor outlives its driver, whose clock then stands still.
STOPPED_CLOCK_SECONDS = 600.0

_is_running = background.new_lock()


class Keys(NamedTuple):
    request: bytes  # its value is the id of the actor's node
    report: bytes


def job_prefix(job: str) -> bytes:
    return f"job/{job}/".encode()


def clock_key(job: str) -> bytes:
    return f"clock/{job}/".encode()


def keys_of(job: str, actor: str, pid: int) -> Keys:
    """With the pid, since a restarted actor keeps its id."""
    return Keys(*(job_prefix(job) + f"{actor}/{pid}/{name}".encode() for name in Keys._fields))


def quiet_period(actors: int) -> float:
    return min(max(CALL_SECONDS, actors / QUIET_REPORTS_PER_SECOND), agent.QUIET_SECONDS)


def start(actor_id: Any) -> None:
    """Called in the actor, by a ticket."""
    if os.environ.get("LEAKWATCH_ENABLED", "").strip().lower() in entry.OFF_WORDS:
        return
    with Boundary():
        if _is_running.acquire(False):
            ticket.add_to_new_classes()
            link = _Link(actor_id.job_id.hex(), actor_id.hex())
            if not background.start_thread(partial(_run, link)):
                _is_running.release()


def _run(link: _Link) -> None:
    with Boundary():
        try:
            while link.is_driver_watching():
                if link.is_requested and (other := _other_watchs_report()):
                    link.pass_on(other)
                elif link.is_requested:
                    _serve(link)
                background.sleep(link.quiet_seconds if link.is_requested else CALL_SECONDS)
            link.withdraw()
        finally:
            ticket.stop_adding()
            _is_running.release()


def _serve(link: _Link) -> None:
    entry.stop_agent()  # as a descendant of the driver it may have been entered already
    recorder.start(find_ancestors_spool())
    agent.serve(link)
    if not _other_watchs_report():
        recorder.stop()


def _other_watchs_report() -> Report | None:
    """That of a watch which this actor hosts, or in which an adapter has enrolled it."""
    sessions = getattr(sys.modules.get("leakwatch.run.session"), "Session", None)
    if session := sessions and sessions.current:
        return next((each.report for each in session.members), Report())
    return ray_actors.served_report()


class _Link:
    def __init__(self, job: str, actor: str) -> None:
        self._clock_key, self._keys = clock_key(job), keys_of(job, actor, os.getpid())
        self._clock, self._node = Clock(), ""
        self._findings: dict[bool, tuple[Finding, ...]] = {True: (), False: ()}  # by `is_own`
        self._told, self._changed, self._asked = b"", monotonic(), -CALL_SECONDS

    @property
    def quiet_seconds(self) -> float:
        return quiet_period(self._clock.workers)

    @property
    def is_requested(self) -> bool:
        return bool(self._node)

    def is_driver_watching(self) -> bool:
        now = monotonic()
        if now - self._asked >= call_period(self._clock.workers):
            self._asked = now
            found = store("multi_get", [self._clock_key, self._keys.request])
            if found is not None:
                self._node = found.get(self._keys.request, b"").decode()
                self._set_clock(found.get(self._clock_key, b""), now)
        return self._clock.is_open and now - self._changed < STOPPED_CLOCK_SECONDS

    def _set_clock(self, told: bytes, now: float) -> None:
        if told != self._told:
            self._told, self._changed = told, now
            self._clock = Clock(**json.loads(told)["clock"]) if told else Clock(is_open=False)
        elif not told:  # the driver may not have seen yet that Ray has started
            self._clock = Clock(is_open=now - self._changed < agent.QUIET_SECONDS)

    def clock(self) -> Clock:
        run = self._clock.run
        is_open = self.is_driver_watching() and self.is_requested and self._clock.run == run
        return self._clock._replace(is_open=is_open and not _other_watchs_report())

    def send(self, monitor: Monitor) -> None:
        self._post(monitor.report(ACTOR), is_own=True)

    def send_holdings(self, holdings: Holdings) -> None:
        """An actor is never asked to look for them."""

    def pass_on(self, report: Report) -> None:
        """Only what is about this process. Any other actor in that report speaks for itself."""
        if report.processes:
            own = report.processes[0]

            def its(found: tuple[Finding, ...]) -> tuple[Finding, ...]:
                ours = (it for it in found if (it.node, it.pid) == (own.node, own.pid))
                return tuple(map(_without_steps, ours))

            self._post(
                Report(
                    processes=(own,),
                    findings=its(report.findings),
                    ignored=its(report.ignored),
                    peaks=tuple(peak for peak in report.peaks if peak.pid == own.pid),
                ),
                is_own=False,
            )

    def withdraw(self) -> None:
        store("del", self._keys.report, False)

    def _post(self, report: Report, is_own: bool) -> None:
        """A finding stays when the watch that made it gives way, until the next one finds it too."""
        self._findings[is_own] = report.findings
        places = set(map(_place, report.findings))
        earlier = (
            replace(it, active=False)
            for it in self._findings[not is_own]
            if _place(it) not in places
        )
        report = replace(report, findings=(*report.findings, *earlier))
        part = relabel(report, node=self._node, rank=_rank())
        ignored = tuple(replace(each, node=self._node) for each in part.ignored)
        part = replace(part, ignored=ignored, nodes=(own_node(self._node),), updated=timestamp())
        store("put", self._keys.report, part.to_json().encode(), True)


def _place(finding: Finding) -> object:
    return finding.kind, finding.device, *((site.file, site.line) for site in finding.sites[:1])


def _without_steps(finding: Finding) -> Finding:
    """Another watch's steps are not the driver's."""
    detail = finding.holder_detail and replace(finding.holder_detail, entries_per_step=None)
    return replace(finding, per_step=None, holder_detail=detail)


def _rank() -> int | None:
    """As Ray Train and the RLHF trainers set it for torch."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else None
