"""Decides when TensorBoard gets scalars, and when its Text tab gets the diagnosis."""

from __future__ import annotations

from pathlib import Path

from leakwatch.outputs import text
from leakwatch.outputs.output import Update
from leakwatch.outputs.scalars import Scalars
from leakwatch.outputs.tensorboard.events import EventFile

# Points are this share of the run's age apart, up to the longest gap.
GAP_SHARE, LONGEST_GAP_SECONDS = 1 / 60, 30.0


class TensorBoardWriter:
    def __init__(self) -> None:
        self._file, self._scalars = EventFile(), Scalars()
        self._news: object = None
        self._next_seconds = 0.0
        self._axis, self._is_in_steps = 0, False

    def write(self, folder: Path, update: Update) -> None:
        report = update.report
        age = (report.updated or 0) - (report.started or 0)
        states = [(f.key, f.verdict, f.confidence, f.active, f.holder) for f in report.findings]
        news, texts = (report.verdict, report.state, states, report.notes, report.out_of_memory), {}
        has_news = news != self._news and (
            report.verdict != "undecided" or report.out_of_memory or self._news is None
        )
        if has_news or not self._file.is_in(folder):
            # Indent it as a code block, so that Markdown does not interpret the user's text.
            lines = text.diagnosis(report).splitlines()
            texts["leakwatch/diagnosis"] = "".join(f"    {line}\n" for line in lines)
        is_due = age >= self._next_seconds or report.state != "running"
        if texts or is_due or update.count or update.line_stats:
            self._next_seconds = age + min(age * GAP_SHARE, LONGEST_GAP_SECONDS)
            self._advance_axis(folder, update.step, age)
            self._file.write(folder, self._axis, self._scalars.of(update), texts)
            self._news = news

    def _advance_axis(self, folder: Path, step: int | None, age: float) -> None:
        """It counts seconds until there are steps, and never goes back."""
        if step is not None and not self._is_in_steps:
            if self._axis:
                self._file.move_to_step_zero(folder)
            self._axis, self._is_in_steps = 0, True
        self._axis = max(self._axis, (step or 0) if self._is_in_steps else int(age))
