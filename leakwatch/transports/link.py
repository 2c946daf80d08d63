"""What every transport carries: snapshots up to the collector, and instructions back down.

Neither end ever waits for the other, so a dead or stuck process cannot hang another.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from leakwatch.report import Report

# A process that has no news sends a snapshot at least this often.
QUIET_SECONDS = 30.0


class Instructions(NamedTuple):
    step: int = 0  # first, where the recorder's thread reads it
    cycle: int = 0
    workers: int = 1
    counts_steps: bool = False
    is_open: bool = True  # False tells the process to end its watch
    run: int = 0  # the same for each call of a callback that is used again
    room_bytes: int = -1  # each process's part of what is left under the limit, if that is known
    look_bytes: int = 0  # the memory that a search for the largest holders may use; 0 for none
    work: int = 0  # as in `Moment`
    request: int = 0  # the latest for an account of what takes the memory


STOP = Instructions(is_open=False)


class Link(Protocol):
    """A process's connection to its collector."""

    @property
    def quiet_seconds(self) -> float:
        """How often to send when there is no news."""

    def instructions(self) -> Instructions: ...

    def send(self, snapshot: Report) -> None:
        """One that cannot be sent is dropped: the run is over, or the next one will do."""
