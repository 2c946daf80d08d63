"""When the main process counts its objects by type."""

from __future__ import annotations

from leakwatch.model.readings import Attempt, ObjectCounts
from leakwatch.probes.census import Census
from leakwatch.process.monitor import Monitor
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic

# Two censuses give the first diff, and a finding gets a third. The rest come as their budget allows.
CENSUS_SECONDS = 4.0
CENSUS_SHARE = 0.0005


class CensusSchedule:
    def __init__(self, monitor: Monitor, attempt: Attempt) -> None:
        self._monitor, self._attempt = monitor, attempt
        self._census, self._budget = Census(), Budget(CENSUS_SHARE, 0.05)
        self._taken = self._tried = 0
        self._next = monotonic() + CENSUS_SECONDS / 2

    def take_if_due(self) -> ObjectCounts | None:
        owed = 2 + self._monitor.has_findings  # one that a busy machine cuts short is tried again
        is_owed = self._taken < owed and self._tried < 2 * owed
        is_due = monotonic() >= self._next and (is_owed or self._budget.is_open)
        if not is_due or self._monitor.is_explaining:
            return None
        self._next, self._tried = monotonic() + CENSUS_SECONDS, self._tried + 1
        with self._budget.spending():
            counts = self._attempt("the counts of objects", self._census.take)
        self._taken += counts is not None
        return counts
