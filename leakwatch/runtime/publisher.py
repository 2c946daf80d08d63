"""Writes a run's reports to its folder: `report.json`, the history and TensorBoard's events."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from leakwatch.background import Errands
from leakwatch.boundary import Boundary
from leakwatch.messages import say
from leakwatch.outputs.folder import Folder, default_path
from leakwatch.outputs.history import HistoryWriter
from leakwatch.outputs.report_file import write_report
from leakwatch.outputs.tensorboard import TensorBoardWriter
from leakwatch.outputs.text import plain
from leakwatch.readings import Count, LineStat
from leakwatch.report import Report
from leakwatch.runtime.progress import Progress
from leakwatch.runtime.workers.ranks import Merger, Rank


class Publisher:
    """Has a thread of its own, since a disk can hang. Each output fails alone, and is tried again
    with the next report."""

    def __init__(self, path: Path | None, rank: Rank | None, boundary: Boundary) -> None:
        base = path or default_path(rank and rank.launch)
        self.on_new_folder: Callable[[Path], object] = lambda path: None
        self._folder = Folder(base / f"rank-{rank.number}" if rank else base)
        self._merger = Merger(base, rank) if rank else None
        self._boundary = boundary
        self._board, self._history = TensorBoardWriter(), HistoryWriter()
        self._began = time.monotonic()
        self._announced: Path | None = None
        self._count: Count | None = None  # outlives a report that a newer one replaces
        self._is_running = False
        # The thread stays for as long as the run, or the count of threads would flicker.
        self._errands = Errands(lambda: 60.0 if self._is_running else None)
        self.wait = self._errands.wait

    @property
    def path(self) -> Path:
        return self._folder.path

    def publish(self, report: Report, progress: Progress, count: Count | None) -> None:
        self._count = count or self._count
        self._errands.submit(partial(self._write, report, self._step(progress)), key="report")

    def log_snapshot(self, stats: list[LineStat], progress: Progress) -> None:
        if stats:
            self._errands.submit(
                partial(self._write_snapshot, stats, self._step(progress)), key="snapshot"
            )

    def _write(self, report: Report, step: int) -> None:
        count, self._count = self._count, None
        self._is_running = report.state == "running"
        with self._boundary:
            self._folder.claim()
            for output in (
                partial(self._write_report, report=report),
                partial(self._history.append, report=report),
                partial(self._board.log_report, step=step, report=report, count=count),
            ):
                with self._boundary:
                    self._folder.write(output)
            if (path := self.path) != self._announced:
                self._announced = path
                say(
                    logging.INFO,
                    f"leakwatch: watching; report and TensorBoard events in {plain(str(path))}",
                )
                self.on_new_folder(path)
            if merger := self._merger:
                self._folder.write(lambda _: merger.update(report))
        if not self._is_running:
            self._folder.release()

    def _write_report(self, path: Path, report: Report) -> None:
        while not write_report(path, report):
            path = self._folder.claim()

    def _write_snapshot(self, stats: list[LineStat], step: int) -> None:
        if self._announced:
            with self._boundary:
                self._folder.claim()
                self._folder.write(partial(self._board.log_snapshot, step=step, stats=stats))

    def _step(self, progress: Progress) -> int:
        """A program that counts no steps is drawn against seconds."""
        return progress.step if progress.counts_steps else int(time.monotonic() - self._began)
