"""How far training has come: the one thing that the training thread tells the watch."""

from __future__ import annotations

from collections.abc import Callable


class Progress:
    __slots__ = ("counts_steps", "cycle", "due", "planned_steps", "step")

    def __init__(self, counts_steps: bool = True) -> None:
        self.step = 0
        self.cycle = 0
        self.planned_steps: int | None = None
        self.counts_steps = counts_steps
        # Set by the watch to have one reading taken between two steps, when memory is lowest.
        self.due: Callable[[], None] | None = None

    def advance(self, steps: int = 1) -> None:
        self.step += steps
        due = self.due
        if due is not None:
            self.due = None
            due()
