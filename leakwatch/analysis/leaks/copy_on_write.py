"""Finds a forked worker that copies its parent's pages: its private memory rises but not its RSS."""

from __future__ import annotations

from dataclasses import replace

from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.metrics import LARGE_BYTES
from leakwatch.analysis.leaks.series import RECENT_SECONDS
from leakwatch.analysis.leaks.verdict import decide
from leakwatch.model.readings import MIB, Moment
from leakwatch.report import Finding

# Negative, so that it differs from the ids that the worker's own watch gives.
FINDING_ID = -1


class CopyOnWriteTracker:
    def __init__(self, inherited_bytes: int) -> None:
        self._inherited = inherited_bytes
        self._recent: list[tuple[Moment, int]] = []

    def add(self, moment: Moment, still_shared: int, faulted: int, faulted_by_us: int) -> None:
        """The amounts are in bytes. A page also stops being shared when the parent writes to it, so
        no more are counted than the worker itself has faulted on."""
        self._inherited = max(self._inherited, still_shared)
        copied = min(self._inherited - still_shared, faulted - faulted_by_us)
        self._recent.append((moment, max(copied, 0)))
        while (
            len(self._recent) > 2 and moment.seconds - self._recent[1][0].seconds > RECENT_SECONDS
        ):
            del self._recent[0]

    @property
    def finding(self) -> Finding | None:
        if not self._recent or self._recent[-1][1] < LARGE_BYTES:
            return None
        (then, before), (now, copied) = self._recent[0], self._recent[-1]
        gain = max(copied - before, 0)
        seconds, steps = now.seconds - then.seconds, now.step - then.step
        per_second = gain / seconds if seconds else 0
        per_step = gain / steps if steps > 0 else None
        growth = Growth(then, now, 0, copied, per_second, per_step)
        finding = decide(Evidence("copy_on_write", growth, room_bytes=self._inherited - copied))
        return finding and replace(finding, active=gain > MIB or not seconds, id=FINDING_ID)
