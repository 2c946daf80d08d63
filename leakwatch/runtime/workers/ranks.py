"""Distributed training: each rank has a folder of its own, and one report covers them all."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from leakwatch.analysis.merge import merge
from leakwatch.outputs.output import Update
from leakwatch.outputs.report_file import REPORT, read_report, write_report
from leakwatch.report import Report

# Rank 0 merges at each report. Another does when it has news, or rank 0 has been silent this long.
TAKE_OVER_SECONDS = 6.0


class Rank(NamedTuple):
    number: int
    world_size: int

    @property
    def launch(self) -> str:
        """A name that the ranks of one launcher agree on."""
        launcher = psutil.Process().parent() or psutil.Process()
        started = time.strftime("%Y%m%d-%H%M%S", time.localtime(launcher.create_time()))
        return f"{started}-{launcher.pid}"


def from_environment() -> Rank | None:
    number, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if number.isdecimal() and size.isdecimal() and int(size) > 1:
        return Rank(int(number), int(size))
    return None


class Merger:
    def __init__(self, folder: Path, rank: Rank) -> None:
        self._folder, self._rank = folder, rank
        self._merged_folder = folder
        self._born = psutil.Process().create_time()
        self._standing: object = None

    def write(self, folder: Path, update: Update) -> None:
        own = update.report
        standing = own.state, own.verdict, [finding.key for finding in own.findings]
        if self._rank.number and standing == self._standing and self._is_fresh():
            return
        self._standing = standing
        parts = [
            own if n == self._rank.number else self._read(n) for n in range(self._rank.world_size)
        ]
        present = [part for part in parts if part]
        forecasts = [part.forecast for part in present if part.forecast and part.forecast.seconds]
        merged = merge(present)
        # The merge counts every rank's growth against the host; a rank knows its own pace.
        soonest = min(forecasts, key=lambda each: each.seconds or 0, default=None)
        running = any(part.state == "running" for part in present)
        merged = replace(
            merged,
            forecast=merged.forecast if len(forecasts) > 1 else soonest or merged.forecast,
            state="running" if running else "finished",
            step=own.step,
            started=min(part.started or 0 for part in present),
            updated=own.updated,
        )
        while True:
            self._merged_folder.mkdir(parents=True, exist_ok=True)
            if write_report(self._merged_folder, merged):
                return
            self._merged_folder /= "all-ranks"  # a name that every rank arrives at

    def _is_fresh(self) -> bool:
        with contextlib.suppress(OSError):
            return time.time() - (self._merged_folder / REPORT).stat().st_mtime < TAKE_OVER_SECONDS
        return False

    def _read(self, number: int) -> Report | None:
        with contextlib.suppress(OSError, ValueError):
            report = read_report(self._folder / f"rank-{number}")
            if (report.updated or 0) >= self._born:  # otherwise an earlier run's
                return report
        return None
