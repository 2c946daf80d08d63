"""What is done about each look at the limits: a warning, a stop, and what a post-mortem would need."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from leakwatch.outputs.console import Console
from leakwatch.process.monitor import Monitor
from leakwatch.run.limit_watch import LimitWatch
from leakwatch.run.member import Member, publishers_of
from leakwatch.support.boundary import Boundary
from leakwatch.transports import flight_files

# The recorder's thread writes to the run's folder once this share of the room has been taken.
KEEP_FROM_SHARE = 0.25


class LimitResponse:
    def __init__(
        self,
        limits: LimitWatch,
        monitor: Monitor,
        console: Console,
        boundary: Boundary,
    ) -> None:
        self._limits, self._monitor, self._console = limits, monitor, console
        self._attempt = boundary.attempt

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
            publisher.keep_flight(flight, is_in_sight, keep_from)

    def _look_for_holders(self) -> bool:
        """In the main process. True if there are new ones."""
        flight, usage = self._limits.flight, self._monitor.usage
        size = flight.processes[0].anonymous_bytes if flight else 0
        has_looked = usage.look_if_grown(size, self._limits.look_bytes)
        if has_looked and usage.holdings and flight and flight.spool:
            flight_files.save_holdings(flight.spool, usage.holdings)
        return has_looked
