"""Watches the Ray actors that an adapter names, on any node.

An actor's own thread puts its reports in Ray's key-value store, so one that is stuck in a call is
still heard, and the driver never waits for an actor.
"""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from leakwatch.analysis.merge import ended, relabel
from leakwatch.attach import entry
from leakwatch.model.flight import Holdings
from leakwatch.probes import recorder
from leakwatch.process import agent
from leakwatch.process.monitor import Monitor
from leakwatch.process.progress import Progress
from leakwatch.report import Node, Report
from leakwatch.run.roster import Departed
from leakwatch.support import background
from leakwatch.support.boundary import Boundary
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.transports.ray.store import (
    CALL_SECONDS,
    MOST_MISSED,
    call_period,
    own_node,
    store,
)
from leakwatch.transports.spool import Clock, find_ancestors_spool

Seat = tuple[str, int]  # a role and an index

# The environment steps that this process has sampled.
sampled = Progress()
_served_run: str | None = None
_last_sent = Report()


def served_report() -> Report | None:
    """The latest of this actor's reports, if an adapter has enrolled it."""
    return _last_sent if _served_run else None


class _Link:
    """An actor's end. One that samples for training counts its own steps, which are current."""

    def __init__(self, run: str, seat: Seat, samples: bool) -> None:
        self._run, self._seat, self._samples = run, seat, samples
        self._node = ray.get_runtime_context().get_node_id()
        self._clock, self._asked = Clock(counts_steps=True), -CALL_SECONDS

    @property
    def quiet_seconds(self) -> float:
        return call_period(self._clock.workers)

    def clock(self) -> Clock:
        if monotonic() - self._asked >= self.quiet_seconds:
            self._asked, key = monotonic(), f"{self._run}/clock".encode()
            found = store("multi_get", [key])
            if found is not None:
                self._clock = Clock(*json.loads(found[key])) if found else Clock(is_open=False)
        step = sampled.step if self._samples else self._clock.step
        is_open = self._clock.is_open and _served_run == self._run
        return self._clock._replace(step=step, is_open=is_open, run=hash(self._run))

    def send(self, monitor: Monitor) -> None:
        global _last_sent
        _last_sent = report = replace(
            relabel(monitor.report(*self._seat), node=self._node),
            nodes=(own_node(self._node),),
            step=sampled.step if self._samples else None,
            updated=timestamp(),
        )
        store("put", _key(self._run, self._seat), report.to_json().encode(), True)

    def send_holdings(self, holdings: Holdings) -> None:
        """An actor is never asked to look for them."""


def _key(run: str, seat: Seat) -> bytes:
    return f"{run}/{seat[0]}/{seat[1]}".encode()


def _start_agent(run: str, seat: Seat, samples: bool, actor: object) -> None:
    """Runs in the actor."""
    global _served_run
    with Boundary():
        if _served_run != run:
            entry.stop_agent()  # as a descendant of the driver it may have been entered already
            _served_run, link = run, _Link(run, seat, samples)
            background.start_thread(partial(_serve, link))


def _serve(link: _Link) -> None:
    """On the driver's node, its records reach the driver's post-mortem."""
    global _served_run
    run = _served_run
    with Boundary():
        recorder.start(find_ancestors_spool())
        agent.serve(link)
        if _served_run == run:
            recorder.stop()
            _served_run = None


@dataclass
class _Heard:
    data: bytes
    report: Report
    at: float


class Actors:
    """The driver's end."""

    def __init__(self) -> None:
        self.actor_ids: frozenset[str] = frozenset()  # of all that have been enrolled
        self._node = ray.get_runtime_context().get_node_id()
        self._run = uuid.uuid4().hex
        self._seats: dict[bytes, Seat] = {}
        self._calls: dict[Seat, Any] = {}
        self._heard: dict[Seat, _Heard] = {}
        self._departed = Departed()
        self._sampled, self._counted, self._sampled_when_counted = 0, 0, sampled.step
        self._is_closed = False
        self._tell(Progress())

    def enrol(self, role: str, handles: Mapping[int, Any], samples: bool, again: bool) -> None:
        """Starts a watch in each actor that is silent or, with `again`, in each. Never waits."""
        self.actor_ids |= {handle._actor_id.hex() for handle in handles.values()}
        for index, handle in handles.items():
            seat = role, index
            if seat not in self._calls:  # replaced whole, since the watch's thread reads it
                self._seats = self._seats | {_key(self._run, seat): seat}
            if self._has_answered(seat) and (again or self._is_silent(seat)):
                self._calls[seat] = handle.__ray_call__.remote(
                    partial(_start_agent, self._run, seat, samples)
                )

    def count(self, progress: Progress, steps: int) -> None:
        """`steps` is RLlib's own count. Until the next one, the runners' reports add to it."""
        self._counted, self._sampled_when_counted = steps, self._sampled + sampled.step
        progress.step = max(progress.step, steps)

    def own_node(self) -> Node:
        return own_node(self._node)

    def gather(self, progress: Progress) -> list[Report]:
        seats = self._seats
        for key, data in ((store("multi_get", list(seats)) if seats else None) or {}).items():
            self._hear(seats[key], data)
        steps = self._counted + self._sampled + sampled.step - self._sampled_when_counted
        progress.step = max(progress.step, steps)
        self._tell(progress)
        total = sum(heard.report.step or 0 for heard in self._heard.values())
        parts = [
            ended(part) if self._is_silent(seat) else part
            for seat, heard in self._heard.items()
            for part in [_in_global_steps(heard.report, total)]
        ]
        return parts + self._departed.reports

    def close(self) -> None:
        self._is_closed = True
        store("del", f"{self._run}/".encode(), True)

    def _tell(self, progress: Progress) -> None:
        if not self._is_closed:
            clock = Clock(progress.step, progress.cycle, len(self._seats), counts_steps=True)
            store("put", f"{self._run}/clock".encode(), json.dumps(clock).encode(), True)

    def _hear(self, seat: Seat, data: bytes) -> None:
        old = self._heard.get(seat)
        if old and old.data == data:
            return
        report, before = Report.from_dict(json.loads(data)), 0
        if old and (old.report.processes[0].pid, old.report.processes[0].node) == (
            report.processes[0].pid,
            report.processes[0].node,
        ):
            before = old.report.step or 0
        elif old:  # restarted
            total = sum(heard.report.step or 0 for heard in self._heard.values())
            self._departed.add(_in_global_steps(old.report, total))
        self._sampled += (report.step or 0) - before
        self._heard[seat] = _Heard(data, report, monotonic())

    def _is_silent(self, seat: Seat) -> bool:
        heard = self._heard.get(seat)
        return not heard or monotonic() - heard.at > MOST_MISSED * call_period(len(self._seats))

    def _has_answered(self, seat: Seat) -> bool:
        call = self._calls.get(seat)
        if call is None:
            return True
        if not ray.wait([call], timeout=0)[0]:
            return False
        with contextlib.suppress(RayError):  # Ray would log an error that nobody had asked for
            ray.get(call)
        return True


def _in_global_steps(part: Report, total: int) -> Report:
    """A runner's rates are per step of its own, which are a share of the run's."""
    if not (part.findings and part.step and total):
        return part
    share = part.step / total
    findings = []
    for finding in part.findings:
        detail = finding.holder_detail
        if detail and detail.entries_per_step:
            detail = replace(detail, entries_per_step=detail.entries_per_step * share)
        per_step = finding.per_step and finding.per_step * share
        findings.append(replace(finding, per_step=per_step, holder_detail=detail))
    return replace(part, findings=tuple(findings))
