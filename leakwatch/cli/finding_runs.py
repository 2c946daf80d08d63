"""Finds the folder of the run that a user means."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

from leakwatch.cli.common import Failure
from leakwatch.outputs.report_file import REPORT, is_foreign
from leakwatch.probes import procfs
from leakwatch.transports.spool import published_folder

MOST_DEPTH = 3


def find_run(folder: Path) -> Path:
    """The latest run in or under a folder."""
    if folder.name == REPORT and folder.is_file():
        return folder.parent
    if not folder.is_dir():
        raise Failure(f"there is no folder {folder}")
    strangers: list[Path] = []
    for depth in range(MOST_DEPTH + 1):
        reports = list(folder.glob("*/" * depth + REPORT))
        if ours := [path for path in reports if not is_foreign(path.parent)]:
            return max(ours, key=lambda path: path.stat().st_mtime).parent
        strangers += reports
    if strangers:  # reading it will say what is wrong with it
        return strangers[0].parent
    raise Failure(f"there is no run in {folder}: it holds no {REPORT}")


def folder_of_process(pid: int) -> Path | None:
    """That of the nearest watch in or above this process or, for a launcher, of one below it."""
    with contextlib.suppress(psutil.Error, OverflowError):
        process = psutil.Process(pid)
        below = (each.pid for each in process.children(recursive=True))
        folders = map(published_folder, (pid, *procfs.ancestors(pid), *below))
        return next((it for it in folders if it and (it / REPORT).exists()), None)
    return None
