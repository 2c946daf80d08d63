"""How far training has come: the one thing that the training thread tells the watch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from leakwatch.model.readings import Moment
from leakwatch.support.clock import monotonic
from leakwatch.support.extension import AVAILABLE, native

# At most this much of a pause between two watched calls counts, or it would look like level memory.
LONGEST_PAUSE_SECONDS = 10.0


if TYPE_CHECKING:
    _Steps = native.Steps
else:
    _Steps = native.Steps if AVAILABLE else type("Steps", (), {"__slots__": ("step",)})


class Progress(_Steps):
    __slots__ = (
        "counts_steps",
        "cycle",
        "is_inferred",
        "planned_steps",
        "request_reading",
        "stop_checks",
        "work",
    )

    def __init__(self, counts_steps: bool = True) -> None:
        self.step = 0
        self.cycle = 0
        self.work = 0  # as in `Moment`
        self.stop_checks = 0  # reads of `should_stop`, which a loop may make without a step
        self.planned_steps: int | None = None
        self.counts_steps = counts_steps
        self.is_inferred = False  # the steps come from the libraries that the program uses
        # The watch sets this when it wants a reading between two steps, where memory is lowest.
        self.request_reading: Callable[[], None] | None = None

    def advance(self, steps: int = 1) -> None:
        self.step += steps
        due = self.request_reading
        if due is not None:
            due()


class RunClock:
    """Seconds, steps and cycles that start at zero and never go back, whichever adapter counts."""

    def __init__(self, progress: Progress) -> None:
        # Kept as one tuple, so that the training thread always reads a consistent state.
        self._mark = (monotonic(), progress, progress.step, progress.cycle, Moment(0.0))
        self._longest_gap = math.inf

    @property
    def progress(self) -> Progress:
        return self._mark[1]

    def now(self) -> Moment:
        when, progress, step, cycle, then = self._mark
        return Moment(
            then.seconds + min(monotonic() - when, self._longest_gap),
            then.step + max(progress.step - step, 0),
            then.cycle + max(progress.cycle - cycle, 0),
            progress.work,
        )

    def mark(self, progress: Progress | None = None) -> bool:
        """Restarts the count from now, optionally with a new `progress`. True if the steps went back."""
        was_set_back = self.progress.step < self._mark[2]
        self.progress.request_reading, progress = None, progress or self.progress
        self._mark = (monotonic(), progress, progress.step, progress.cycle, self.now())
        self._longest_gap = math.inf
        return was_set_back

    def pause(self) -> None:
        self.mark()
        self._longest_gap = LONGEST_PAUSE_SECONDS
