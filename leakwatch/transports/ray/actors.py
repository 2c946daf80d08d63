"""The collector's end of the transport: actors are found in Ray's table, named, and heard from."""

from __future__ import annotations

import json
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from leakwatch.analysis.roster import Departed, fallen_silent, relabel
from leakwatch.libraries.ray import runs_users_code
from leakwatch.model.codec import to_plain
from leakwatch.probes import liveness
from leakwatch.report import Report
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.support.masking import masked
from leakwatch.transports.link import Instructions
from leakwatch.transports.ray import caller
from leakwatch.transports.ray.connection import Connection, NamedActors
from leakwatch.transports.ray.link import (
    ACTOR,
    Keys,
    Request,
    instructions_key,
    job_prefix,
    keys_of,
    quiet_period,
)
from leakwatch.transports.ray.store import MOST_MISSED, living_actors, store
from leakwatch.transports.spool import ABANDONED_SECONDS

# Actors are told the step this often, since their rates per step are no more exact than that.
TELL_SECONDS = 0.5
# After a request that Ray did not answer, the next waits this long, since each one delays the watch.
RETRY_SECONDS = 15.0
# Reading the table takes time in proportion to the job's actors.
TABLE_SHARE = 0.002
# An actor that got a ticket with its class has reported by this time. Any other is sent one by a call.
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
    group: NamedActors | None = None  # if an adapter has named it
    wanted_label: _Label | None = None  # its role or rank, if it has one
    label: _Label | None = None  # `wanted_label`, unless another actor had it first
    data: bytes = b""
    snapshot: Report | None = None
    heard_at: float = field(default_factory=timestamp)  # or first seen
    is_called: bool = False  # since `heard_at`


class Actors:
    """A driver hears from every actor of its job. An actor hears only from those that an adapter names."""

    def __init__(self, connection: Connection, departed: Departed, counts: Counter[str]) -> None:
        """`counts` are of the actors of each class so far. They outlast a `ray.shutdown`."""
        self.connection, self._job = connection, connection.job_id.hex()
        self._departed, self._counts = departed, counts
        self._actors: dict[Keys, _Actor] = {}
        self._numbers: dict[str, int] = {}  # by id, of those that live or may be restarted
        self._table = Budget(TABLE_SHARE, 0.1)
        self._caller: subprocess.Popen[bytes] | None = None
        self._next_round, self._gap = 0.0, CALL_AFTER_SECONDS
        self._answers, self._next_telling = False, 0.0  # whether Ray answered the last request
        self._collections = 0

    def tell(self, instructions: Instructions) -> None:
        if monotonic() < self._next_telling:
            return
        # A driver that only waits, as Ray Train's does, leaves each rank to count its own steps.
        counts = instructions.counts_steps and instructions.step > 0
        told = instructions._replace(workers=len(self._actors), counts_steps=counts)
        stored = json.dumps({**to_plain(told), "time": timestamp()}).encode()
        key = instructions_key(self.connection.collector)
        self._answers = store("put", key, stored, True) is not None
        self._next_telling = monotonic() + (TELL_SECONDS if self._answers else RETRY_SECONDS)

    def snapshots(self, groups: Sequence[NamedActors]) -> list[Report]:
        self._collections += 1
        if self._answers and self._collections > 1:  # training may be waiting for the first
            if self._collections == 2:
                _remove_old_jobs()
            self._hear()
            if self._table.is_open:
                with self._table.spending():
                    self._follow_table({it: group for group in groups for it in group.roles})
            self._call_the_silent()
        heard = [
            fallen_silent(it.snapshot)
            if liveness.state_of(True, it.heard_at) == "silent"
            else it.snapshot
            for it in self._actors.values()
            if it.snapshot
        ]
        return [*heard, *self._notes()]

    def close(self, is_connected: bool) -> None:
        if self._caller:
            self._caller.kill()
            self._caller.wait()
        for actor in self._actors.values():
            if actor.snapshot and not is_connected:
                self._departed.add(actor.snapshot)
        if is_connected:
            _remove(self.connection.collector)

    def _hear(self) -> None:
        actors = {keys.snapshot: actor for keys, actor in self._actors.items()}
        for key, data in ((store("multi_get", list(actors)) if actors else None) or {}).items():
            if data != (actor := actors[key]).data:
                snapshot = self._named(Report.from_dict(json.loads(data)), actor)
                actor.snapshot = actor.group.hear(actor.id, snapshot) if actor.group else snapshot
                actor.data, actor.heard_at, actor.is_called = data, timestamp(), False

    def _named(self, snapshot: Report, actor: _Actor) -> Report:
        """Names the actor by its role or rank or, if another has that name, by its class and number."""
        own = snapshot.processes[0]
        has_role = own.role != ACTOR
        wanted_label = (own.role, own.index, own.rank) if has_role else (actor.kind, None, own.rank)
        if wanted_label != actor.wanted_label and (has_role or own.rank is not None):
            is_taken = not actor.group and any(
                it.label == wanted_label for it in self._actors.values()
            )
            actor.wanted_label, actor.label = wanted_label, None if is_taken else wanted_label
        role, index, rank = actor.label or (actor.kind, actor.number, own.rank)
        return relabel(snapshot, role=role, index=index, rank=rank, command=actor.name)

    def _follow_table(self, groups: dict[str, NamedActors]) -> None:
        """`groups` are by the ids of their actors."""
        rows = living_actors(self.connection.job_id)
        if rows is None:
            return
        living = {
            keys_of(self._job, row.actor_id.hex(), row.pid): row
            for row in sorted(rows, key=lambda row: row.start_time)
            if row.actor_id.hex() in groups or (self.connection.drivers_node and _is_users(row))
        }
        for keys in self._actors.keys() - living.keys():
            self._forget(keys)
        for keys, row in living.items():
            actor, group = self._actors.get(keys), groups.get(row.actor_id.hex())
            if actor is None or (group and not actor.group):
                role = group.roles[row.actor_id.hex()] if group else ()
                request = Request(self.connection.collector, row.node_id.hex(), *role)
                # An adapter's request replaces the driver's, and never the other way round.
                if (
                    store("put", keys.request, json.dumps(to_plain(request)).encode(), bool(group))
                    is None
                ):
                    return
                self._actors[keys] = replace(actor or self._new_actor(row), group=group)

    def _new_actor(self, row: Any) -> _Actor:
        actor_id, kind = row.actor_id.hex(), row.class_name.rpartition("<locals>.")[2]
        if actor_id not in self._numbers:
            self._numbers[actor_id] = self._counts[kind]
            self._counts[kind] += 1
        name = masked(row.name) or None
        return _Actor(actor_id, kind, self._numbers[actor_id], name, row.max_restarts != 0)

    def _forget(self, keys: Keys) -> None:
        actor = self._actors.pop(keys)
        if actor.snapshot:
            self._departed.add(actor.snapshot)
        if not actor.can_restart:
            del self._numbers[actor.id]
        for key in keys:
            store("del", key, False)

    def _call_the_silent(self) -> None:
        """Sends each a ticket only once, so that calls do not pile up in one that cannot answer."""
        now, lost_after = timestamp(), MOST_MISSED * quiet_period(len(self._actors))
        silent = [
            actor
            for actor in self._actors.values()
            if now - actor.heard_at > (lost_after if actor.snapshot else CALL_AFTER_SECONDS)
            and not actor.is_called
        ]
        for actor in silent:
            if actor.group:  # the adapter has a handle, and calls it itself
                actor.group.unheard.add(actor.id)
        silent = [actor for actor in silent if not actor.group]
        is_calling = self._caller and self._caller.poll() is None
        if silent and not is_calling and now >= self._next_round:
            self._next_round, self._gap = now + self._gap, min(2 * self._gap, LONGEST_GAP_SECONDS)
            ids = [actor.id for actor in silent]
            self._caller = caller.launch(self.connection.drivers_node, self._job, ids)
            for actor in silent:
                actor.is_called = True

    def _notes(self) -> list[Report]:
        names = [
            f"{actor.kind} {actor.number}"
            for actor in self._actors.values()
            if actor.is_called and not actor.snapshot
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


def _is_users(row: Any) -> bool:
    module = row.function_descriptor.python_function_descriptor.module_name
    return bool(module) and runs_users_code(module)  # an actor in Java or C++ has none


def _remove(collector: str) -> None:
    """Only a driver's name is also the prefix of its actors' keys. Other actors remove their own."""
    for prefix in (job_prefix(collector), instructions_key(collector)):
        if store("del", prefix, True) is None:
            return


def _remove_old_jobs() -> None:
    """A driver that leaves a lasting cluster before its watch ends cannot remove its keys."""
    keys = store("keys", instructions_key("")[:-1])
    for key, told in ((store("multi_get", keys) if keys else None) or {}).items():
        if timestamp() - json.loads(told)["time"] > ABANDONED_SECONDS:
            _remove(key.decode().split("/")[1])
