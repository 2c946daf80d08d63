"""The figures of one failure on a device that its reasons are judged by."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from leakwatch.analysis.oom import why
from leakwatch.analysis.oom.device_parts import Part, parts_of, total
from leakwatch.libraries import LIBRARIES
from leakwatch.libraries.library import Situation, is_within
from leakwatch.model.device_memory import Failure, Owners
from leakwatch.report import Role, Why
from leakwatch.support.units import size

REMEDIES = [remedy for library in LIBRARIES for remedy in library.remedies]


class Reason(NamedTuple):
    why: Why
    cause: str
    fix: str
    freed_bytes: float | None = None
    leaked: frozenset[int] = frozenset()  # the addresses of the blocks that earlier steps left


class DeviceState:
    def __init__(self, failure: Failure, steps_made: int) -> None:
        """`steps_made` stands in where there are no books."""
        book, device = failure.book, failure.device
        self.failure, self.owners, self.parts = (
            failure,
            failure.owners or Owners(),
            parts_of(failure),
        )
        self.limit_bytes, self.requested_bytes = (
            device.limit_bytes or 0,
            failure.requested_bytes or 0,
        )
        self.has_stepped = (book.turns_made if book else steps_made) >= why.LEAST_STEPS
        # How far this turn has gone beyond all that fitted.
        self.surge_bytes = (
            device.allocated_bytes + self.requested_bytes - (book.survived_bytes if book else 0)
        )
        self.least_bytes = why.LEAST_SHARE * self.limit_bytes
        self.stack = (
            failure.maker.stack if failure.maker else failure.at.stack if failure.at else ()
        )

    def is_within(self, places: Iterable[str]) -> bool:
        """Whether the allocation that failed was."""
        return is_within(self.stack, places)

    def bytes_of(self, *roles: Role) -> int:
        return total(part for part in self.parts if part.role in roles)

    def advise(self, reason: Why, cause: str, situation: Situation, freed_bytes: float) -> Reason:
        """With the first library's remedy that applies."""
        remedy = next(
            each
            for each in REMEDIES
            if each.situation == situation and (not each.calls or self.is_within(each.calls))
        )
        return Reason(reason, cause, remedy.text.format(freed=size(freed_bytes)), freed_bytes)


def of_largest_holder(parts: Sequence[Part]) -> list[Part]:
    """Blocks with no known holder count as one holder's."""
    amounts = Counter[str | None]()
    for part in parts:
        amounts[part.holder] += part.bytes
    largest = max(amounts, key=amounts.__getitem__, default=None)
    return [part for part in parts if part.holder == largest]
