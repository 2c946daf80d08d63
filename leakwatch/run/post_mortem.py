"""The last report of a run that could not write it itself."""

from __future__ import annotations

import contextlib
from pathlib import Path

from leakwatch.analysis.job import merge_job
from leakwatch.outputs.output import Update
from leakwatch.outputs.report_file import read_report, write_report
from leakwatch.outputs.tensorboard.writer import TensorBoardWriter
from leakwatch.report import Report
from leakwatch.run.killed_run import examined
from leakwatch.run.subfolders import ASIDE, Parts


def as_it_stands(folder: Path, last: Report, is_live: bool, status: int | None = None) -> Report:
    """`last` says that the run goes on. `is_live` is whether its main process does."""
    own = last if is_live else examined(folder, last, status)
    home = folder.parent if folder.name == ASIDE else folder
    parts = Parts(last.started or 0).read(home, own, is_last=True)
    return merge_job(parts, own) if parts else own


def close_run(folder: Path, status: int | None = None) -> tuple[Report | None, bool]:
    """For a process that has outlived the run: its last report, and whether that had to be made here."""
    try:
        last = read_report(folder)
        if last.state != "running":
            return last, False
        last = as_it_stands(folder, last, False, status)
    except (OSError, ValueError):  # it could not write there, or the program has since
        return None, False
    if last.state == "running":  # on other hosts, and the last rank to end will write it
        return last, False
    with contextlib.suppress(OSError):
        if write_report(folder, last) and last.out_of_memory:
            TensorBoardWriter().write(folder, Update(last, last.step or 0))
    return last, True
