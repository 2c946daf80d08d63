"""Reads the reports of a job's ranks and programs, each from its subfolder of the job's folder."""

from __future__ import annotations

import contextlib
import json
import os
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from leakwatch.analysis.job import ranks_in
from leakwatch.analysis.merge import ended
from leakwatch.outputs.report_file import REPORT
from leakwatch.report import OutOfMemory, Report
from leakwatch.run.folder import is_abandoned
from leakwatch.run.killed_run import DAMAGED, examined
from leakwatch.support.files import read_plain, refuse_planted_links

RANK, PROGRAM = "rank-", "program-"
# A run that finds the folder taken. It is a part if it has ranks of the same job, from another host.
_SIBLING = "run-"
# Where the whole job's report goes if the program has a file of its own with one of our names.
ASIDE = "all-ranks"
MOST_REPLACED = 64


class _Known(NamedTuple):
    version: tuple[int, int]
    report: Report | None  # None for an earlier job's, or a stranger's


class Parts:
    def __init__(self, since: float) -> None:
        """A report that was last written before the Unix time `since` is an earlier job's."""
        self._since = since
        self._known: dict[Path, _Known] = {}
        # Those with something to say whose folder a later program has taken.
        self._replaced: deque[Report] = deque(maxlen=MOST_REPLACED)
        self.untold_deaths: list[OutOfMemory] = []  # of parts that could not say so themselves

    def read(self, folder: Path, own: Report | None = None, is_last: bool = False) -> list[Report]:
        """`own` is the report of the run that holds the folder itself."""
        names = _names_in(folder)
        parts = [
            part
            for name in names
            if name.startswith((RANK, PROGRAM))
            if (part := self._read(folder / name, is_last))
        ]
        ranks = {rank for part in (*parts, own or Report()) for rank in ranks_in(part)}
        for name in names if ranks else ():
            part = self._read(folder / name, is_last) if name.startswith(_SIBLING) else None
            if part and (theirs := ranks_in(part)) and not theirs & ranks:
                parts.append(part)
                ranks |= theirs
        return [*parts, *self._replaced]

    def _read(self, folder: Path, is_last: bool) -> Report | None:
        known = self._known.get(folder)
        try:
            status = os.stat(folder / REPORT)
        except OSError:
            return known and known.report
        version = status.st_ino, status.st_mtime_ns
        is_unchanged = known is not None and known.version == version
        part = known.report if known and is_unchanged else self._load(folder)
        if known and known.report and part and part.started != known.report.started:
            self._keep(known.report)
        is_in_doubt = part and part.state == "running" and (is_unchanged or is_last)
        if part and is_in_doubt and is_abandoned(folder, part.updated or 0):
            last, part = part, _gone(examined(folder, part))
            if part.out_of_memory and not last.out_of_memory:
                self.untold_deaths.append(part.out_of_memory)
        self._known[folder] = _Known(version, part)
        return part

    def _load(self, folder: Path) -> Report | None:
        """Without the check of each value's type that `read_report` makes, which takes far longer."""
        with contextlib.suppress(OSError, *DAMAGED):
            refuse_planted_links(folder)
            part = Report.from_dict(json.loads(read_plain(folder / REPORT)))
            if part.processes and (part.updated or 0) >= self._since:
                return part if part.state == "running" else replace(part, forecast=None)
        return None

    def _keep(self, part: Report) -> None:
        if part.findings or part.out_of_memory:
            self._replaced.append(replace(_gone(part), state="finished"))


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:  # it has just been deleted, and is made again for the next write
        return []


def _gone(part: Report) -> Report:
    return replace(ended(part), nodes=part.nodes, forecast=None)


def is_any_rank_running(folder: Path) -> bool:
    """Stops at the first, since every rank asks this as it ends."""
    for name in _names_in(folder):
        with contextlib.suppress(OSError, *DAMAGED):
            if name.startswith(RANK):
                stored = json.loads(read_plain(folder / name / REPORT))
                if stored["state"] == "running" and not is_abandoned(
                    folder / name, stored["updated"]
                ):
                    return True
    return False
