"""The collector: gathers the snapshots of a run's processes, merges them, notices deaths and speaks."""

from __future__ import annotations

import math
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from leakwatch.analysis.forecast import Pace
from leakwatch.analysis.job import largest_first, with_ranks
from leakwatch.analysis.merge import merge, with_death
from leakwatch.analysis.roster import Departed
from leakwatch.analysis.usage.answers import PATIENCE_SECONDS, unanswered
from leakwatch.model.flight import Raised
from leakwatch.outputs.console import Console
from leakwatch.probes import ranks
from leakwatch.probes.errors import exit_with
from leakwatch.probes.limits import read_limit
from leakwatch.process.monitor import Monitor
from leakwatch.report import Node, OutOfMemory, Report
from leakwatch.run.children import ChildProcesses
from leakwatch.run.limit_response import LimitResponse
from leakwatch.run.limit_watch import LimitWatch
from leakwatch.run.member import Member, Subject
from leakwatch.run.what_is_run import WhatIsRun
from leakwatch.support.boundary import Boundary
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.support.messages import say
from leakwatch.transports.link import Instructions
from leakwatch.transports.ray.cluster import Cluster

# The pace of the steps is that of the last minute or so.
PACE_REPORTS = 20
AFTER_A_FAULT_SECONDS = 3.0
WORKERS = "the workers"


class Collector:
    """Runs on the watch's thread. `members` are the watches that are active in the main process."""

    def __init__(self, monitor: Monitor, subject: Subject, boundary: Boundary) -> None:
        self._monitor, self._subject, self._attempt = monitor, subject, boundary.attempt
        self._departed, self._what_is_run = Departed(), WhatIsRun(subject.watched_pid)
        self.children = ChildProcesses(self._departed, subject.watched_pid)
        self._cluster = Cluster(self._departed)
        self.limits = LimitWatch(self.children)
        self.console = Console(
            say, lambda: self.limits.uses(self.last), self.limits.leakwatch_bytes
        )
        self.respond_to_limits = LimitResponse(self.limits, monitor, self.console, boundary).act
        self.last = Report()
        self.rank: int | None = None
        self.request = 0  # the latest for an account of what takes the memory
        self._asked_at = -math.inf
        self._steps: deque[tuple[float, int]] = deque(maxlen=PACE_REPORTS)
        self._started, self._run = timestamp(), time.monotonic_ns()

    def open(self) -> None:
        """A watched call begins. Workers that ended between two calls do not count as deaths."""
        self.limits.run_usage = None
        self.limits.deaths.vanished.clear()
        self._attempt(WORKERS, partial(self.children.open, self._instructions()))

    def close(self) -> None:
        self.children.close()
        self._cluster.close()

    def forget_pace(self) -> None:
        self._steps.clear()

    def instruct(self) -> None:
        self.children.tell(self._instructions())
        self._cluster.tell(self._instructions())

    def _instructions(self) -> Instructions:
        progress = self._monitor.progress
        return Instructions(
            progress.step,
            progress.cycle,
            counts_steps=progress.counts_steps,
            run=self._run,
            work=progress.work,
            request=self.request,
        )

    def ask(self, request: int) -> None:
        """The others are told first, so that they work on their answers meanwhile."""
        self.request, self._asked_at = request, monotonic()
        self._attempt(WORKERS, partial(self.children.search_now, self._monitor.progress))
        self.instruct()
        if not self._subject.watched_pid:
            self._monitor.answer(request)

    @property
    def awaits_answers(self) -> bool:
        is_recent = monotonic() - self._asked_at < PATIENCE_SECONDS
        return is_recent and bool(unanswered(self.last, self.request))

    def account_unasked(self, is_last: bool) -> None:
        if not self._subject.watched_pid:
            self._monitor.account_at_end() if is_last else self._monitor.account_if_due()
        if is_last:
            self._attempt(WORKERS, self.children.account_at_end)

    def read_children(self) -> None:
        self._attempt(WORKERS, partial(self.children.tick, self._monitor.progress))

    def count_children(self) -> None:
        if (count := self.children.take_new_count()) is not None:
            self._monitor.new_child_count = count

    def look_at_limits(self, members: Sequence[Member]) -> Node:
        """Measures the run against its limits. Returns this machine, with its tightest limit."""
        host, limits = socket.gethostname(), self.limits
        node = self._attempt(
            "the memory limit",
            lambda: self._cluster.own_node() or Node(None, read_limit(), host=host),
        ) or Node(None, host=host)
        given = min(filter(None, (each.settings.memory_limit for each in members)), default=None)
        limits.next_look = monotonic() + AFTER_A_FAULT_SECONDS
        look = partial(limits.look, self._monitor.clock, node.limit, given, self.last)
        self._attempt("the watch on the limits", look)
        self._monitor.set_room(limits.room_for_each_bytes)
        return replace(node, limit=limits.tightest.limit) if limits.tightest else node

    def collect(self, members: Sequence[Member], with_children: bool) -> Report:
        self._attempt(
            "the cluster", partial(self._cluster.follow, [it.actors for it in members if it.actors])
        )
        node = self.look_at_limits(members)
        self._monitor.read_peak()
        actors = self._attempt("the cluster's actors", partial(self._hear_actors, members)) or []
        gather = partial(self.children.snapshots, self._monitor.progress, actors)
        children = self._attempt(WORKERS, gather) if with_children else None
        local = [*(children or ()), *self._departed.snapshots]
        if self._subject.watched_pid:
            local = largest_first(local, self._subject.watched_pid, self._subject.watched_identity)
        else:
            self.rank = ranks.number_now(self.rank)
            local.insert(0, self._monitor.report("main", command=self._subject.command))
        main, *others = with_ranks(local, self.rank, node.name)
        snapshots = [replace(main, nodes=(node,)), *others, *actors]
        report = merge(snapshots, _ignored_by(members), self._pace(), self.last.findings)
        death = self.limits.deaths.out_of_memory or report.out_of_memory
        report = with_death(report, death, _ignored_by(members))
        report = self._described(report, is_brief=not with_children)
        self.last = replace(report, state="running", started=self._started, updated=timestamp())
        return self.last

    def as_finished(self, members: Sequence[Member], raised: Raised | None) -> Report:
        """The last report, for a watch that ends here, perhaps with an error."""
        finished = replace(self.last, state="finished")
        if not (raised and self.limits.run_usage):
            return finished
        examine = partial(self._examine, self.limits.deaths.examine_error, raised)
        death = self._attempt("the post-mortem", examine)
        return self._described(with_death(finished, death, _ignored_by(members)))

    def _described(self, report: Report, is_brief: bool = False) -> Report:
        describe = partial(self._what_is_run.added_to, report, is_brief)
        return self._attempt("the command and the versions", describe) or report

    def standing_failure(self) -> OutOfMemory | None:
        """The failure on a GPU that will have ended the run if its exit status proves not to be 0."""
        examine = partial(self._examine, self.limits.deaths.examine_devices, exit_with(None))
        return self._attempt("the post-mortem", examine)

    def _examine(
        self, examine: Callable[..., OutOfMemory | None], raised: Raised
    ) -> OutOfMemory | None:
        now = self.limits.run_usage
        return now and examine(raised, now, self.last, self._cluster.refusals())

    def _hear_actors(self, members: Sequence[Member]) -> list[Report]:
        self._cluster.tell(self._instructions())
        snapshots = self._cluster.snapshots()
        for each in members:
            if each.actors:
                each.progress.step = max(each.progress.step, each.actors.steps)
        return snapshots

    def _pace(self) -> Pace:
        progress, now = self._monitor.progress, monotonic()
        self._steps.append((now, progress.step))
        then, steps_then = self._steps[0]
        speed = (progress.step - steps_then) / (now - then) if now > then else None
        return (
            Pace(progress.step, speed, progress.planned_steps) if progress.counts_steps else Pace()
        )


def _ignored_by(members: Sequence[Member]) -> list[str]:
    return [pattern for member in members for pattern in member.settings.ignore]
