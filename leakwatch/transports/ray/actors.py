"""Every actor of a driver's job: found in Ray's table, named by its class, and heard from inside."""

from __future__ import annotations

import json
import subprocess
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from leakwatch.analysis.merge import relabel
from leakwatch.libraries.ray import runs_users_code
from leakwatch.process.progress import Progress
from leakwatch.report import Node, Report
from leakwatch.run.roster import Departed
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.support.masking import masked
from leakwatch.transports.ray import caller
from leakwatch.transports.ray.link import (
    ACTOR,
    Keys,
    clock_key,
    job_prefix,
    keys_of,
    quiet_period,
)
from leakwatch.transports.ray.store import MOST_MISSED, living_actors, own_node, store
from leakwatch.transports.spool import ABANDONED_SECONDS, Clock

# Actors are told the step this often, since their rates per step are no more exact than that.
CLOCK_SECONDS = 0.5
# A request that Ray does not answer holds up the driver's own watch, so the next one waits.
RETRY_SECONDS = 15.0
# Reading the table takes time in proportion to the job's actors.
TABLE_SHARE = 0.002
# An actor whose class brought a ticket has reported by then. Any other is called.
CALL_AFTER_SECONDS = 5.0
# A round of calls costs a second or two of CPU, so the gap between rounds doubles up to this.
LONGEST_GAP_SECONDS = 120.0
MOST_NAMED_IN_NOTE = 5

_Label = tuple[str, int | None, int | None]  # a role, an index and a rank


@dataclass
class _Actor:
    """One life of an actor: a restart makes another."""

    id: str
    kind: str  # its class
    number: int
    name: str | None  # that the program gave it
    can_restart: bool
    wish: _Label | None = None  # a better name than its class and number
    label: _Label | None = None  # that name, if it got it
    data: bytes = b""
    report: Report | None = None
    heard_at: float = field(default_factory=time.monotonic)  # or first seen
    is_called: bool = False  # since then


class Job:
    def __init__(self, job_id: Any, node: Any, departed: Departed, counts: Counter[str]) -> None:
        """`node` is Ray's record of the driver's. The rest outlasts a `ray.shutdown`."""
        self.node, self._job_id, self._job = node, job_id, job_id.hex()
        self._departed, self._counts = departed, counts
        self._run = time.time_ns()
        self._actors: dict[Keys, _Actor] = {}
        self._numbers: dict[str, int] = {}  # by id, of those that live or may be restarted
        self._table = Budget(TABLE_SHARE, 0.1)
        self._caller: subprocess.Popen[bytes] | None = None
        self._next_round, self._gap = 0.0, CALL_AFTER_SECONDS
        self._answers, self._next_telling = False, 0.0  # whether Ray did, the last time
        self._gatherings = 0

    def own_node(self) -> Node:
        return own_node(self.node.node_id)

    def tell(self, progress: Progress) -> None:
        if monotonic() < self._next_telling:
            return
        # A driver that only waits, as Ray Train's does, leaves each rank to count its own steps.
        counts = progress.counts_steps and progress.step > 0
        clock = Clock(progress.step, progress.cycle, len(self._actors), counts, run=self._run)
        told = json.dumps({"clock": clock._asdict(), "time": timestamp()})
        self._answers = store("put", clock_key(self._job), told.encode(), True) is not None
        wait = CLOCK_SECONDS if self._answers else RETRY_SECONDS
        self._next_telling = monotonic() + wait

    def gather(self, elsewhere: Collection[str]) -> list[Report]:
        """`elsewhere` are the ids of actors whose reports come by another way."""
        for keys in [keys for keys, actor in self._actors.items() if actor.id in elsewhere]:
            self._forget(keys)
        self._gatherings += 1
        if self._answers and self._gatherings > 1:  # training may be waiting for the first
            if self._gatherings == 2:
                _sweep()
            self._hear()
            if self._table.is_open:
                with self._table.spending():
                    self._follow_table(elsewhere)
            self._call_the_silent()
        return [*(it.report for it in self._actors.values() if it.report), *self._notes()]

    def close(self, is_connected: bool) -> None:
        if self._caller:
            self._caller.kill()
            self._caller.wait()
        if is_connected:
            _remove(self._job)
        else:
            for actor in self._actors.values():
                if actor.report:
                    self._departed.add(actor.report)

    def _hear(self) -> None:
        actors = {keys.report: actor for keys, actor in self._actors.items()}
        for key, data in ((store("multi_get", list(actors)) if actors else None) or {}).items():
            if data != (actor := actors[key]).data:
                actor.report = self._named(Report.from_dict(json.loads(data)), actor)
                actor.data, actor.heard_at, actor.is_called = data, monotonic(), False

    def _named(self, part: Report, actor: _Actor) -> Report:
        """By its role under an adapter, or its rank, unless another actor has that name already."""
        own = part.processes[0]
        has_role = own.role not in (ACTOR, "main")
        wish = (own.role, own.index, own.rank) if has_role else (actor.kind, None, own.rank)
        if wish != actor.wish and (has_role or own.rank is not None):
            is_taken = any(other.label == wish for other in self._actors.values())
            actor.wish, actor.label = wish, None if is_taken else wish
        role, index, rank = actor.label or (actor.kind, actor.number, own.rank)
        part = relabel(part, role=role, index=index, rank=rank, command=actor.name)
        name = part.processes[0].name
        return replace(part, ignored=tuple(replace(it, process=name) for it in part.ignored))

    def _follow_table(self, elsewhere: Collection[str]) -> None:
        rows = living_actors(self._job_id)
        if rows is None:
            return
        living = {
            keys_of(self._job, row.actor_id.hex(), row.pid): row
            for row in sorted(rows, key=lambda row: row.start_time)
            if _is_wanted(row) and row.actor_id.hex() not in elsewhere
        }
        for keys in self._actors.keys() - living.keys():
            if report := self._actors[keys].report:
                self._departed.add(report)
            self._forget(keys)
        for keys, row in living.items():
            if keys not in self._actors:
                node = row.node_id.hex().encode()
                if store("put", keys.request, node, True) is None:
                    return
                self._actors[keys] = self._new_actor(row)

    def _new_actor(self, row: Any) -> _Actor:
        actor_id, kind = row.actor_id.hex(), row.class_name.rpartition("<locals>.")[2]
        if actor_id not in self._numbers:
            self._numbers[actor_id] = self._counts[kind]
            self._counts[kind] += 1
        name = masked(row.name) or None
        return _Actor(actor_id, kind, self._numbers[actor_id], name, row.max_restarts != 0)

    def _forget(self, keys: Keys) -> None:
        actor = self._actors.pop(keys)
        if not actor.can_restart:
            del self._numbers[actor.id]
        for key in keys:
            store("del", key, False)

    def _call_the_silent(self) -> None:
        """Each once, so that calls do not pile up in one that is busy or has no leakwatch."""
        now = monotonic()
        if (self._caller and self._caller.poll() is None) or now < self._next_round:
            return
        lost_after = MOST_MISSED * quiet_period(len(self._actors))
        silent = [
            actor
            for actor in self._actors.values()
            if now - actor.heard_at > (lost_after if actor.report else CALL_AFTER_SECONDS)
            and not actor.is_called
        ]
        if silent:
            self._next_round, self._gap = now + self._gap, min(2 * self._gap, LONGEST_GAP_SECONDS)
            self._caller = caller.launch(self.node, self._job, [it.id for it in silent])
            for actor in silent:
                actor.is_called = True

    def _notes(self) -> list[Report]:
        names = [
            f"{actor.kind} {actor.number}"
            for actor in self._actors.values()
            if actor.is_called and not actor.report
        ]
        if not names:
            return []
        more = len(names) - MOST_NAMED_IN_NOTE
        listed = ", ".join(names[:MOST_NAMED_IN_NOTE]) + f" and {more} more" * (more > 0)
        why = (
            "The process that calls them has failed."
            if self._caller and self._caller.returncode
            else "One that was running before its watch began answers only between two calls,"
            " and one whose Python has no leakwatch never does."
        )
        return [Report(notes=(f"These Ray actors have not answered: {listed}. {why}",))]


def _is_wanted(row: Any) -> bool:
    module = row.function_descriptor.python_function_descriptor.module_name
    return bool(module) and runs_users_code(module)  # an actor in Java or C++ has none


def _remove(job: str) -> None:
    for prefix in (job_prefix(job), clock_key(job)):
        if store("del", prefix, True) is None:
            return


def _sweep() -> None:
    """A driver that leaves a lasting cluster before its watch ends cannot remove its keys."""
    keys = store("keys", b"clock/")
    for key, told in ((store("multi_get", keys) if keys else None) or {}).items():
        if timestamp() - json.loads(told)["time"] > ABANDONED_SECONDS:
            _remove(key.decode().split("/")[1])
