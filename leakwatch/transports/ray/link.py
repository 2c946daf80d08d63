"""An actor's end of the transport. `actors.py` is the collector's.

The collector keeps its instructions in Ray's store, and a request for each actor that it wants to
hear from. The actor's own thread sends the snapshots, so one that is stuck in a call is still heard.
"""

from __future__ import annotations

import json
import os
from dataclasses import replace
from typing import NamedTuple

from leakwatch.analysis.roster import on_node, relabel
from leakwatch.model.codec import from_plain
from leakwatch.report import Finding, Report
from leakwatch.support.clock import monotonic
from leakwatch.transports.link import QUIET_SECONDS, STOP, Instructions
from leakwatch.transports.ray.store import CALL_SECONDS, call_period, own_node, store

ACTOR = "actor"  # the role of one that leaves its name to the collector
# Snapshots that have no news are spaced so that the collector reads about this many a second.
QUIET_SNAPSHOTS_PER_SECOND = 10
# A detached actor outlives its driver, whose instructions then stop changing.
ABANDONED_AFTER_SECONDS = 600.0


class OwnSteps:
    """The environment steps that this process has sampled. An adapter counts them."""

    count = 0


class Request(NamedTuple):
    collector: str  # whose instructions to follow: the job's id, if that is the driver
    node: str
    role: str = ACTOR
    number: int | None = None
    samples: bool = False  # it counts its own steps, which are more current than the collector's


class Keys(NamedTuple):
    request: bytes
    snapshot: bytes


def job_prefix(job: str) -> bytes:
    return f"job/{job}/".encode()


def instructions_key(collector: str) -> bytes:
    return f"instructions/{collector}/".encode()


def keys_of(job: str, actor: str, pid: int) -> Keys:
    """With the pid, since a restarted actor keeps its id."""
    return Keys(*(job_prefix(job) + f"{actor}/{pid}/{name}".encode() for name in Keys._fields))


def quiet_period(actors: int) -> float:
    return min(max(CALL_SECONDS, actors / QUIET_SNAPSHOTS_PER_SECOND), QUIET_SECONDS)


class RayLink:
    def __init__(self, job: str, actor: str) -> None:
        self.request: Request | None = None
        self._job, self._keys = job, keys_of(job, actor, os.getpid())
        self._instructions, self._stored = Instructions(), b""
        self._changed_at, self._next_call = monotonic(), 0.0
        # The latest of the agent, and of a watch that the actor hosts.
        self._findings: dict[bool, tuple[Finding, ...]] = {True: (), False: ()}

    @property
    def quiet_seconds(self) -> float:
        return quiet_period(self._instructions.workers)

    def instructions(self) -> Instructions:
        if monotonic() >= self._next_call:
            self._next_call = monotonic() + call_period(self._instructions.workers)
            self._ask()
        # The driver may not have seen yet that Ray has started.
        patience = ABANDONED_AFTER_SECONDS if self._stored else QUIET_SECONDS
        if monotonic() - self._changed_at >= patience:
            return STOP
        if self.request and self.request.samples:
            return self._instructions._replace(step=OwnSteps.count, counts_steps=True)
        return self._instructions

    def _ask(self) -> None:
        key = instructions_key(self.request.collector if self.request else self._job)
        if (found := store("multi_get", [key, self._keys.request])) is None:
            return
        stored = found.get(self._keys.request)
        self.request = from_plain(Request, json.loads(stored)) if stored else None
        if self.request and instructions_key(self.request.collector) != key:
            self._ask()
        elif (stored := found.get(key, b"")) != self._stored:
            self._stored, self._changed_at = stored, monotonic()
            self._instructions = from_plain(Instructions, json.loads(stored)) if stored else STOP

    def send(self, snapshot: Report) -> None:
        if (request := self.request) is None:
            return
        rank = _rank() if request.role == ACTOR else None
        snapshot = self._with_earlier_findings(snapshot)
        snapshot = relabel(snapshot, role=request.role, index=request.number, rank=rank)
        snapshot = replace(
            on_node(snapshot, request.node),
            nodes=(own_node(request.node),),
            step=OwnSteps.count if request.samples else None,
        )
        store("put", self._keys.snapshot, snapshot.to_json().encode(), True)

    def withdraw(self) -> None:
        self.request = None
        store("del", self._keys.snapshot, False)

    def _with_earlier_findings(self, snapshot: Report) -> Report:
        """A finding stays when the watch that made it gives way, until the next one finds it too."""
        is_agents, pid = snapshot.started is None, os.getpid()
        own = self._findings[is_agents] = tuple(it for it in snapshot.findings if it.pid == pid)
        places = {each.place for each in own}
        earlier = (it for it in self._findings[not is_agents] if it.place not in places)
        stopped = (replace(each, active=False) for each in earlier)
        return replace(snapshot, findings=(*snapshot.findings, *stopped))


def _rank() -> int | None:
    """As Ray Train and the RLHF trainers set it."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else None
