"""The transport between a job's ranks and programs: each one's snapshot is the report in its subfolder."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from leakwatch.analysis.job import ranks_in
from leakwatch.analysis.roster import Departed, ended
from leakwatch.outputs.report_file import REPORT, read_report
from leakwatch.probes import exits
from leakwatch.report import OutOfMemory, Report
from leakwatch.run.folder import state_of_run
from leakwatch.run.killed_run import with_true_state
from leakwatch.support.files import refuse_planted_links

RANK, PROGRAM = "rank-", "program-"
# The subfolder of a run that found the folder taken. It may hold this job's ranks on another host.
_SIBLING = "run-"
# Where the whole job's report goes if the program has a file of its own with one of our names.
ALL_RANKS = "all-ranks"


class _Known(NamedTuple):
    version: tuple[int, int]
    report: Report | None  # None for an earlier job's, or a stranger's


class Subfolders:
    def __init__(self, since: float) -> None:
        """A report that was last written before the time `since` is an earlier job's."""
        self._since = since
        self._known: dict[Path, _Known] = {}
        self._replaced = Departed()  # parts with findings, whose subfolder a later one has taken
        self.untold_deaths: list[OutOfMemory] = []  # of parts that could not say so themselves

    def read(self, folder: Path, own: Report | None = None, is_last: bool = False) -> list[Report]:
        """`own` is the report of the run that holds the folder itself."""
        found = (self._read(path, is_last) for path in _subfolders(folder, RANK, PROGRAM))
        parts = list(filter(None, found))
        ranks = {rank for part in (*parts, own or Report()) for rank in ranks_in(part)}
        for path in siblings_in(folder) if ranks else ():
            part = self._read(path, is_last)
            if part and (theirs := ranks_in(part)) and not theirs & ranks:
                parts.append(part)
                ranks |= theirs
        return [*parts, *self._replaced.snapshots]

    def _read(self, folder: Path, is_last: bool) -> Report | None:
        known = self._known.get(folder)
        try:
            status = os.stat(folder / REPORT)
        except OSError:
            return known and known.report
        version, before = (status.st_ino, status.st_mtime_ns), known and known.report
        is_unchanged = known is not None and known.version == version
        part = before if is_unchanged else _load(folder)
        if part and (part.updated or 0) < self._since:
            part = None
        is_replaced = before and part and part.started != before.started
        if before and is_replaced and (before.findings or before.out_of_memory):
            self._replaced.add(before)
        if part and not part.has_ended and (is_unchanged or is_last):
            exit_status = exits.status_of(part.processes[0].identity)
            last, part = part, with_true_state(folder, part, exit_status)
            part = ended(part) if part.has_ended else part
            if part.out_of_memory and not last.out_of_memory:
                self.untold_deaths.append(part.out_of_memory)
        self._known[folder] = _Known(version, part)
        return part


def _load(folder: Path) -> Report | None:
    with contextlib.suppress(OSError, ValueError):
        refuse_planted_links(folder / REPORT)
        return read_report(folder)
    return None


def _subfolders(folder: Path, *prefixes: str) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if name.startswith(prefixes)]
    except FileNotFoundError:  # it has just been deleted, and is made again for the next write
        return []


def siblings_in(folder: Path) -> list[Path]:
    return _subfolders(folder, _SIBLING)


def is_any_rank_running(folder: Path) -> bool:
    """Stops reading at the first running rank, since every rank asks this as it ends."""
    return any(
        (last := _load(path)) and not last.has_ended and state_of_run(path, last) != "killed"
        for path in _subfolders(folder, RANK)
    )
