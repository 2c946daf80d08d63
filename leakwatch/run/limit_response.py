"""Acts on each measurement of the limits: warns, stops training, and saves data for a post-mortem."""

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
        for pressure in self._limits.pressures:
            usage, rise = pressure.usage, pressure.rise
            if pressure.is_near and not is_left_to_programs:
                rate = rise.per_second if rise else None
                self._console.warn_of_nearness(usage.limit, rate, usage.kind == "shared_memory")
        rises = [each.rise for each in self._limits.pressures if each.rise]
        # A device that is nearly full is normal, so it can stop training but gets no warning.
        for rise in (*rises, *self._monitor.devices.rises):
            if rise.is_about_to_cross:
                for member in members:
                    member.hear_limit_is_imminent(rise.could_stop)
        if has_reported or (self._limits.is_changing and self._limits.is_in_sight):
            self._keep_flight_files(members)
        if self._attempt("the largest holders", self._look_for_holders):  # last, as it is slow
            self._keep_flight_files(members)

    def _keep_flight_files(self, members: Sequence[Member]) -> None:
        """Saves the run's usage in the spool at once, and in the run's folder when its disk allows."""
        limits, usage = self._limits, self._limits.tightest
        if limits.run_usage is None or usage is None:
            return
        run_usage, is_in_sight = limits.deaths.fullest(limits.run_usage), limits.is_in_sight
        if is_in_sight and run_usage.spool:
            with contextlib.suppress(OSError):
                flight_files.save_run_usage(run_usage.spool, run_usage)
        keep_from = run_usage.processes[0].own_bytes + int(KEEP_FROM_SHARE * usage.room_bytes)
        for publisher in publishers_of(members):
            publisher.keep_flight_files(run_usage, is_in_sight, keep_from)

    def _look_for_holders(self) -> bool:
        """Looks for the main process's largest holders, if that is due. Returns whether it did."""
        run_usage, heights = self._limits.run_usage, self._monitor.heights
        size = run_usage.processes[0].anonymous_bytes if run_usage else 0
        has_looked = heights.look_if_grown(size, self._limits.look_bytes)
        if has_looked and heights.holdings and run_usage and run_usage.spool:
            flight_files.save_holdings(run_usage.spool, heights.holdings)
        return has_looked
