"""One report, and one voice on the console, for all the ranks and programs of a job.

Each of those has a collector of its own, and writes to a subfolder. Whichever process holds the job's
folder merges theirs and writes the whole: `leakwatch run` if there is one, or else one of the ranks.
So nobody waits for anybody, and the writes grow no faster than the ranks.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from leakwatch.analysis.job import in_job_order
from leakwatch.analysis.merge import merge
from leakwatch.outputs.console import Console
from leakwatch.outputs.report_file import read_report
from leakwatch.report import Report
from leakwatch.run.folder import Folder, has_foreign_files, is_held
from leakwatch.run.subfolders import ALL_RANKS, Subfolders, is_any_rank_running
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic

# Merging holds the GIL of a process that may be training, so a large job is merged less often.
MERGE_SHARE, MERGE_BURST_SECONDS = 0.02, 0.5


class Job:
    """What the process that holds a job's folder knows of the job."""

    def __init__(self, since: float, console: Console, earlier: Report | None = None) -> None:
        """`earlier` is the last report of a process that held the folder before this one."""
        self.has_parts = self.is_running = False
        self._subfolders, self._console, self._earlier = Subfolders(since), console, earlier
        self._budget = Budget(MERGE_SHARE, MERGE_BURST_SECONDS)
        self.spending = self._budget.spending
        if earlier:
            console.take_as_told(earlier)

    def whole(self, folder: Path, own: Report | None, is_last: bool) -> Report | None:
        """The whole job's report, or None if it is too soon to merge again.

        `own` is the report of the run that writes in the job's folder itself, if there is one.
        """
        if self.has_parts and not (is_last or self._budget.is_open):
            return None
        parts = self._subfolders.read(folder, own, is_last)
        self.has_parts = bool(parts)
        if not parts:
            return own
        rest = own or (self._earlier and replace(self._earlier, state="finished"))
        merged = merge(in_job_order(parts, rest))
        if is_last and not merged.has_ended and not any(map(_is_running_rank, parts)):
            # A program that the job leaves behind, such as a server, does not keep it running.
            merged = replace(merged, state="finished")
        untold = [(each.pid, each.time) for each in self._subfolders.untold_deaths]
        if (death := merged.out_of_memory) and (death.pid, death.time) not in untold:
            self._console.take_death_as_told(death)
        self.is_running = not merged.has_ended
        self._console.update(merged, monotonic(), may_wait=not is_last)
        return merged


def _is_running_rank(part: Report) -> bool:
    return not part.has_ended and any(each.rank is not None for each in part.processes)


class JobLock:
    """A rank's hold on the job's folder, which it takes if no live process has it."""

    def __init__(self, path: Path, name: str, since: float, console: Console) -> None:
        """`name` tells this job's ranks from another's."""
        self.folder = Folder(path, name)
        self.job: Job | None = None
        self.is_first_holder = False  # no other process has held it for this job
        self._path, self._name, self._since, self._console = path, name, since, console

    def take(self, is_last: bool) -> Job | None:
        """Takes the folder if it is free. A rank that is ending takes it only if it is the last."""
        if not self.job and (
            is_held(self.folder.path) or (is_last and is_any_rank_running(self._path))
        ):
            return None
        while has_foreign_files(self.folder.path):
            self.give_up()
            self.folder = Folder(self.folder.path / ALL_RANKS, self._name)
        earlier = None if self.job else self._last_report()
        if not self.folder.claim_if_free(keeps_files=bool(self.job or earlier)):
            self.job = None
        elif not self.job:
            self.job, self.is_first_holder = (
                Job(self._since, self._console, earlier),
                earlier is None,
            )
        return self.job

    def give_up(self) -> None:
        self.job = None
        self.folder.release()

    def _last_report(self) -> Report | None:
        with contextlib.suppress(OSError, ValueError):
            last = read_report(self.folder.path)
            return last if (last.updated or 0) >= self._since else None
        return None
