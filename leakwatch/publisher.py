"""Writes a run's reports to its folder: `report.json`, the history and TensorBoard's events."""

from __future__ import annotations

import time
from pathlib import Path

from leakwatch.boundary import Boundary, log
from leakwatch.outputs.folder import Folder, default_path, write_report
from leakwatch.outputs.history import HistoryWriter
from leakwatch.outputs.tensorboard import Board
from leakwatch.outputs.text import plain
from leakwatch.progress import Progress
from leakwatch.readings import Count, LineStat
from leakwatch.report import Report
from leakwatch.workers.ranks import Merger, Rank


class Publisher:
    """Each output fails alone, and is tried again with the next report."""

    def __init__(self, path: Path | None, rank: Rank | None, boundary: Boundary) -> None:
        base = path or default_path(rank and rank.launch)
        self._folder = Folder(base / f"rank-{rank.number}" if rank else base)
        self._merger = Merger(base, rank) if rank else None
        self._boundary = boundary
        self._board, self._history = Board(), HistoryWriter()
        self._began = time.monotonic()
        self._announced: Path | None = None

    @property
    def path(self) -> Path:
        return self._folder.path

    def publish(self, report: Report, progress: Progress, count: Count | None) -> None:
        with self._boundary:
            path = self._folder.claim()
            if path != self._announced:
                self._announced = path
                log.info(
                    "leakwatch: watching; report and TensorBoard events in %s", plain(str(path))
                )
            with self._boundary:
                write_report(path, report)
            with self._boundary:
                self._history.append(path, report)
            with self._boundary:
                self._board.log_report(path, self._step(progress), report, count)
            if self._merger:
                self._merger.update(report)
        if report.state != "running":
            self._folder.release()

    def log_snapshot(self, stats: list[LineStat], progress: Progress) -> None:
        if stats and self._announced:
            with self._boundary:
                self._board.log_snapshot(self._announced, self._step(progress), stats)

    def _step(self, progress: Progress) -> int:
        """A program that counts no steps is drawn against seconds."""
        return progress.step if progress.counts_steps else int(time.monotonic() - self._began)
