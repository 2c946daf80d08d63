"""One report, and one voice on the console, for all the ranks and programs of a job.

Each of those has a watch of its own, and writes to a subfolder. Whichever process holds the job's
folder reads theirs and writes the whole: `leakwatch run` if there is one, or else one of the ranks.
So nobody waits for anybody, and the writes grow no faster than the ranks.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from leakwatch.analysis.job import merge_job
from leakwatch.outputs.console import Console
from leakwatch.outputs.report_file import read_report
from leakwatch.report import Report
from leakwatch.run.folder import Folder, has_strangers_files, is_held
from leakwatch.run.subfolders import ASIDE, Parts, is_any_rank_running
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic

# Merging holds the GIL of a process that may be training, so a large job is merged less often.
MERGE_SHARE, MERGE_BURST_SECONDS = 0.02, 0.5


class Job:
    """What the process that holds a job's folder knows of the job."""

    def __init__(self, since: float, console: Console, earlier: Report | None = None) -> None:
        """`earlier` is the last report of a process that held the folder before this one."""
        self.has_parts = self.is_running = False
        self._parts, self._console, self._earlier = Parts(since), console, earlier
        self._budget = Budget(MERGE_SHARE, MERGE_BURST_SECONDS)
        self.spending = self._budget.spending
        if earlier:
            console.take_as_told(earlier)

    def whole(self, folder: Path, own: Report | None, is_last: bool) -> Report | None:
        """`own` is that of a run in the folder itself. None if it is too soon for another."""
        if self.has_parts and not (is_last or self._budget.is_open):
            return None
        parts = self._parts.read(folder, own, is_last)
        self.has_parts = bool(parts)
        if not parts:
            return own
        rest = own or (self._earlier and replace(self._earlier, state="finished"))
        merged = merge_job(parts, rest)
        if is_last and not any(_is_running_rank(part) for part in parts):
            # A program that the job leaves behind, such as a server, does not keep it running.
            merged = replace(merged, state="killed" if merged.state == "killed" else "finished")
        if merged.out_of_memory and not self._is_untold(merged):
            self._console.take_death_as_told(merged.out_of_memory)
        self.is_running = merged.state == "running"
        self._console.update(merged, monotonic(), may_wait=not is_last)
        return merged

    def _is_untold(self, merged: Report) -> bool:
        death = merged.out_of_memory
        untold = self._parts.untold_deaths
        return death is not None and any(
            (it.pid, it.time) == (death.pid, death.time) for it in untold
        )


def _is_running_rank(part: Report) -> bool:
    return part.state == "running" and any(each.rank is not None for each in part.processes)


class Turn:
    """A rank's hold on the job's folder, which it takes if no live process has it."""

    def __init__(self, path: Path, since: float, console: Console) -> None:
        self.folder = Folder(path)
        self.job: Job | None = None
        self.is_first = False  # no other process has held it for this job
        self._path, self._since, self._console = path, since, console

    def take(self, is_last: bool) -> Job | None:
        """The last rank to end writes the last report."""
        if not self.job and (
            is_held(self.folder.path) or (is_last and is_any_rank_running(self._path))
        ):
            return None
        while has_strangers_files(self.folder.path):
            self.give_up()
            self.folder = Folder(self.folder.path / ASIDE)
        earlier = None if self.job else self._last_report()
        if not self.folder.claim_if_free(keeps_files=bool(self.job or earlier)):
            self.job = None
        elif not self.job:
            self.job, self.is_first = Job(self._since, self._console, earlier), earlier is None
        return self.job

    def give_up(self) -> None:
        self.job = None
        self.folder.release()

    def _last_report(self) -> Report | None:
        with contextlib.suppress(OSError, ValueError):
            last = read_report(self.folder.path)
            return last if (last.updated or 0) >= self._since else None
        return None
