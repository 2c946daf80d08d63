"""The account of a descendant that does not give its own: the kernel's figures, and recorded lines."""

from __future__ import annotations

from dataclasses import replace

from leakwatch.analysis.usage.host import by_line, known_background, usage_of
from leakwatch.model.readings import MIB
from leakwatch.probes import procfs, regions
from leakwatch.report import Report, Usage
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.transports.flight_files import read_record

# A smaller process is not entered just for its account, and gets none unasked.
LEAST_BYTES = 16 * MIB
# How long a process has to answer: one that was invited just now, and one that has a watch.
INVITED_SECONDS, WATCHED_SECONDS = 3.0, 12.0
NOTE = "It was seen from outside, so there are no holders."


class OutsideUsage:
    def __init__(self, pid: int) -> None:
        self.is_awaited = False
        self._pid, self._request, self._asked_at = pid, 0, 0.0
        self._entry: Usage | None = None

    def answer(self, request: int, inside: Report | None, own_bytes: int, spool: str) -> None:
        if request > self._request:
            self._request, self._asked_at, self.is_awaited = request, monotonic(), True
        if inside and any(each.request >= request for each in inside.usage):
            self.is_awaited = False
        # One that has not taken up an earlier invitation is not waited for again.
        is_worth_inviting = own_bytes >= LEAST_BYTES and self._entry is None
        patience = WATCHED_SECONDS if inside else INVITED_SECONDS * is_worth_inviting
        if self.is_awaited and monotonic() - self._asked_at >= patience:
            self.is_awaited = False
            self._take(spool)

    def take_if_none(self, inside: Report | None, own_bytes: int, spool: str) -> None:
        if own_bytes >= LEAST_BYTES and not (self._entry or (inside and inside.usage)):
            self._take(spool)

    def with_own(self, own: tuple[Usage, ...]) -> tuple[Usage, ...]:
        """`own` are those in its snapshot. They count, unless ours is for a later request."""
        ours = self._entry
        if ours is None or any(it.pid == self._pid and it.request >= ours.request for it in own):
            return own
        return ours, *(each for each in own if each.pid != self._pid or each.device)

    def _take(self, spool: str) -> None:
        record = read_record(spool, self._pid, "record")
        found = usage_of(
            regions.read_regions(self._pid),
            regions.fork_family(self._pid),
            not procfs.is_forked(self._pid),
            by_line(record),
            known_background(record),
        )
        if found.bytes:  # or it has just ended
            self._entry = replace(found, time=timestamp(), request=self._request, note=NOTE)
