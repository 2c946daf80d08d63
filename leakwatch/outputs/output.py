"""What each place in a run's folder is given, and all that it must do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from leakwatch.model.readings import LineStat, ObjectCounts
from leakwatch.report import Report


@dataclass(frozen=True)
class Update:
    report: Report
    step: int = 0  # for the horizontal axis: seconds, where no step is counted
    count: ObjectCounts | None = None  # a census, if one was taken since the last update
    line_stats: Sequence[LineStat] = ()  # and a tracemalloc snapshot


class Output(Protocol):
    def write(self, folder: Path, update: Update) -> None:
        """After an OSError it is called once more, with the folder claimed afresh."""
