"""What is done about each look at the limits: a warning, a stop, and what a post-mortem would need."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Sequence
from functools import partial

from leakwatch.outputs.console import Console
from leakwatch.probes import recorder
from leakwatch.probes.limits import read_limit
from leakwatch.process.monitor import Monitor
from leakwatch.report import Node, Report
from leakwatch.run import flight_files
from leakwatch.run.folder import FLIGHT_FOLDER
from leakwatch.run.limit_watch import LimitWatch
from leakwatch.run.member import Member, publishers_of
from leakwatch.support.boundary import Boundary
from leakwatch.support.clock import monotonic
from leakwatch.transports.ray.cluster import Cluster

# The recorder's thread writes to the run's folder once this share of the room has been taken.
KEEP_FROM_SHARE = 0.25
AFTER_A_FAULT_SECONDS = 3.0


class LimitResponse:
    def __init__(
        self,
        limits: LimitWatch,
        monitor: Monitor,
        console: Console,
        cluster: Cluster,
        boundary: Boundary,
    ) -> None:
        self._limits, self._monitor, self._console = limits, monitor, console
        self._cluster = cluster
        self._attempt, self._host = boundary.attempt, socket.gethostname()

    def look(self, members: Sequence[Member], last: Report) -> Node:
        """Gives this machine, with the limit at which its kernel, or Ray, kills."""
        limits = self._limits

        def own_node() -> Node:
            return self._cluster.own_node(members) or Node(None, read_limit(), host=self._host)

        node = self._attempt("the memory limit", own_node) or Node(None, host=self._host)
        given = min(filter(None, (each.settings.memory_limit for each in members)), default=None)
        limits.next_look = monotonic() + AFTER_A_FAULT_SECONDS
        look = partial(limits.look, self._monitor.clock, node.limit, given, last)
        self._attempt("the watch on the limits", look)
        self._monitor.set_room(limits.room_for_each_bytes)
        return node

    def act(self, members: Sequence[Member], has_reported: bool) -> None:
        is_left_to_programs = any(
            each.subject.watched_pid and each.publisher and each.publisher.is_covered
            for each in members
        )
        for gauge, rise, is_near in (
            (it.gauge, it.rise, it.is_near) for it in self._limits.pressures
        ):
            if is_near and not is_left_to_programs:
                rate = rise.per_second if rise else None
                self._console.warn_of_nearness(gauge.limit, rate, gauge.kind == "shared_memory")
        rises = [each.rise for each in self._limits.pressures if each.rise]
        for rise in (
            *rises,
            *self._monitor.devices.rises,
        ):  # a device that is nearly full is no news
            if rise.is_about_to_cross:
                for member in members:
                    member.hear_limit_is_imminent(rise.could_stop)
        if has_reported or (self._limits.is_changing and self._limits.is_in_sight):
            self._keep_flight(members)
        if self._attempt("the largest holders", self._look_for_holders):  # last, as it is slow
            self._keep_flight(members)

    def _keep_flight(self, members: Sequence[Member]) -> None:
        """In the spool at once, and in the run's folder as soon as its disk allows."""
        limits, gauge = self._limits, self._limits.tightest
        if limits.flight is None or gauge is None:
            return
        flight, is_in_sight = limits.deaths.fullest(limits.flight), limits.is_in_sight
        if is_in_sight and flight.spool:
            with contextlib.suppress(OSError):
                flight_files.save_flight(flight.spool, flight)
        keep_from = flight.processes[0].own_bytes + int(KEEP_FROM_SHARE * gauge.room_bytes)
        for publisher in publishers_of(members):
            kept = publisher.path / FLIGHT_FOLDER
            recorder.keep_records(kept, 0 if is_in_sight else keep_from)
            if flight.spool:
                flight_files.lead_workers_to(flight.spool, kept if is_in_sight else None)
            publisher.keep_flight(flight, with_records=is_in_sight)

    def _look_for_holders(self) -> bool:
        """In the main process. True if there are new ones."""
        flight, usage = self._limits.flight, self._monitor.usage
        size = flight.processes[0].anonymous_bytes if flight else 0
        has_looked = usage.look_if_grown(size, self._limits.look_bytes)
        if has_looked and usage.holdings and flight and flight.spool:
            flight_files.save_holdings(flight.spool, usage.holdings)
        return has_looked
