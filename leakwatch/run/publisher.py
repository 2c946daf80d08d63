"""Writes a run's reports to its folder: `report.json`, the history and TensorBoard's events."""

from __future__ import annotations

import contextlib
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import psutil

from leakwatch.model.device_peak import blocks_wanted
from leakwatch.model.flight import RunUsage
from leakwatch.model.readings import LineStat, ObjectCounts
from leakwatch.outputs.blocks_file import BlocksWriter
from leakwatch.outputs.console import Console
from leakwatch.outputs.history import HistoryWriter
from leakwatch.outputs.ignore_rules import keep_from_the_hub
from leakwatch.outputs.output import Output, Update
from leakwatch.outputs.phrases import plain
from leakwatch.outputs.report_file import ReportWriter
from leakwatch.outputs.tensorboard.writer import TensorBoardWriter
from leakwatch.probes import recorder
from leakwatch.probes.ranks import Rank
from leakwatch.process import saved_blocks
from leakwatch.process.progress import Progress
from leakwatch.report import Report
from leakwatch.run.folder import (
    Folder,
    default_path,
    holder_of,
    is_another_jobs,
    is_held,
    latest_beside,
)
from leakwatch.run.job import Job, JobLock
from leakwatch.run.post_mortem import tell_of_earlier_run
from leakwatch.run.subfolders import PROGRAM, RANK
from leakwatch.run.uploader_client import local_folder, pass_on_messages
from leakwatch.support.background import BackgroundThread
from leakwatch.support.boundary import Boundary
from leakwatch.support.buckets import Bucket
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.support.messages import say
from leakwatch.transports.flight_files import FlightKeeper, lead_workers_to, remove_flight
from leakwatch.transports.requests import read_request, remove_request
from leakwatch.transports.staging import name_of

# A program of a shell script's that ends sooner than this, with nothing to say, leaves no folder.
BRIEF_SECONDS = 0.9
# A part of a job speaks for itself again once its report has not been written for this long.
UNHEARD_SECONDS = 15.0
# The folder is checked for a request this often, which takes one system call.
REQUEST_SECONDS = 1.0


def _new_outputs() -> list[Output]:
    return [BlocksWriter(), ReportWriter(), HistoryWriter(), TensorBoardWriter()]


class Publisher:
    """Has a thread of its own, since a disk can hang. Each output fails alone, and is tried again
    with the next report."""

    _last_said: ClassVar[Path | None] = None

    def __init__(
        self,
        place: Path | Bucket | None,
        rank: Rank | None,
        boundary: Boundary,
        program: str | None = None,
    ) -> None:
        """A rank, or a `program` of a job, writes to a subfolder of `place`."""
        self._base = local_folder(place or default_path(rank and rank.launch), rank)
        self._rank = rank
        part = f"{RANK}{rank.number}" if rank else program and f"{PROGRAM}{program}-{os.getpid()}"
        self._home = self._base / part if part else None
        self._folder = Folder(self._home or self._base)
        self._has_claimed = False
        self._earlier_run: Path | None = None  # the folder of a run that may yet prove dead
        self.on_new_folder: Callable[[Path], object] = lambda path: None
        self.request = 0  # the latest in the run's folder
        self.on_request: Callable[[], object] = lambda: None
        # Only a process's first publisher speaks for a job, and gets the recorder's files.
        self.is_first = True
        self.reached = (0, 0)  # the step and the cycle at which the last call here ended
        self._boundary, self._outputs = boundary, _new_outputs()
        self._keeper = FlightKeeper()
        self._began = monotonic()
        self._announced: Path | None = None
        # Ranks start their watches at different times, and one may end before another begins.
        self._since = timestamp(psutil.Process().create_time()) if rank else timestamp()
        self._console = Console(lambda level, text: say(level, text) if self.is_first else None)
        self._job = None if part else Job(self._since, self._console)
        self._lock: JobLock | None = None
        self._job_outputs = _new_outputs()
        self._covered_at = self._began if part else -math.inf
        # Kept apart, so that they are still written if a newer report replaces a waiting one.
        self._count: ObjectCounts | None = None
        self._line_stats: Sequence[LineStat] = ()
        self._device_blocks: bytes | None = None
        self._is_running = False
        # The thread stays for the whole run. Otherwise the count of threads would go up and down.
        self._background = BackgroundThread(self._look_for_request)
        self.wait = self._background.wait

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def job_path(self) -> Path:
        """Where the report is that covers the job's other ranks and programs too."""
        return self._base if self._home else self.path

    @property
    def whole_path(self) -> Path:
        """As `job_path`, unless a stranger's files have driven that report into a subfolder."""
        return self._lock.folder.path if self._lock else self.job_path

    @property
    def is_part(self) -> bool:
        return self._home is not None

    @property
    def is_covered(self) -> bool:
        """Whether the console hears of this run through the report of its whole job."""
        return monotonic() - self._covered_at < UNHEARD_SECONDS

    def publish(
        self,
        report: Report,
        progress: Progress,
        count: ObjectCounts | None = None,
        line_stats: Sequence[LineStat] = (),
    ) -> None:
        keep_from_the_hub()
        self._count, self._line_stats = count or self._count, line_stats or self._line_stats
        if wanted := blocks_wanted(report):  # a worker's file is removed soon after its end
            self._device_blocks = saved_blocks.find(wanted) or self._device_blocks
        seconds = monotonic() - self._began
        is_brief = self._home and not self._rank and seconds < BRIEF_SECONDS
        was_asked = any(each.request for each in report.usage)
        if not is_brief or report.findings or report.out_of_memory or was_asked:
            step = progress.step if progress.counts_steps else None
            self._background.submit(partial(self._write, report, step), key="report")

    def keep_flight_files(
        self, run_usage: RunUsage, is_in_sight: bool, keep_from_bytes: int
    ) -> None:
        """Until a limit `is_in_sight`, the recorder saves here only from `keep_from_bytes` up."""

        def keep() -> None:
            with contextlib.suppress(OSError):  # the report's own write will tell of that
                if self._is_running:
                    kept = self._keeper.keep(self.path, run_usage, with_records=is_in_sight)
                    if self.is_first:
                        recorder.keep_records(kept, 0 if is_in_sight else keep_from_bytes)
                        lead_workers_to(run_usage.spool, kept if is_in_sight else None)

        self._background.submit(keep, key="flight")

    def in_folder(self, job: Callable[[Path], object], key: str | None = None) -> None:
        """Runs other work with the disk on this thread, after the reports that are waiting."""
        self._background.submit(lambda: self._boundary.run(job, self.path), key)

    def _look_for_request(self) -> float | None:
        if not self._is_running:
            return None
        request = max(map(read_request, {self.path, self.job_path}))
        if request > max(self.request, self._since * 1e6):  # or it was meant for an earlier run
            self.request = request
            self.on_request()
        return REQUEST_SECONDS

    def claim(self) -> None:
        """Takes the folder, or keeps it, and says why the run before this one died."""
        if not self._has_claimed:
            self._has_claimed = True
            if not self._home or (self._rank and self._rank.number == 0):
                self._earlier_run = latest_beside(self._base) or (
                    None if self._home else self._base
                )
            if self._rank:
                self._join_job(self._rank)
        self._folder.claim()
        if not self._home:
            self._tell_of_moved_run(self._folder)
        if earlier := self._earlier_run:
            holder = holder_of(earlier)
            if not is_held(earlier):
                self._earlier_run = None
                tell_of_earlier_run(earlier)
            elif holder and holder.exists:  # if that is unknown, look again with the next report
                self._earlier_run = None

    def _join_job(self, rank: Rank) -> None:
        """Two jobs may be given one folder at once. The second uses a subfolder."""
        name, since, console = rank.job, self._since, self._console
        self._lock = JobLock(self._base, name, since, console)
        if not self._lock.take(is_last=False) and is_another_jobs(self._base, name):
            self._base /= f"job-{name}"
            self._folder.path = self._home = self._base / self._folder.path.name
            self._lock = JobLock(self._base, name, since, console)
        self._tell_of_moved_run(self._lock.folder)

    @staticmethod
    def _tell_of_moved_run(folder: Folder) -> None:
        moved, folder.moved_aside = folder.moved_aside, None
        if moved:
            tell_of_earlier_run(moved, moved_from=folder.path)

    def _write(self, report: Report, step: int | None) -> None:
        update = Update(report, step, self._count, self._line_stats, self._device_blocks)
        self._count, self._line_stats, self._is_running = None, (), report.state == "running"
        with self._boundary:
            self.claim()
            if self._job:
                self._write_whole(self._job, self._folder, self._outputs, update)
            else:
                self._write_outputs(self._folder, self._outputs, update)
            # The job's folder may just have been deleted. Its own write tells of a lasting fault.
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                self._report_to_job(update)
            if (path := self.path) != self._announced:
                self._announced = path
                if path != self._home:
                    self._announce(path)
                self.on_new_folder(path)
            pass_on_messages(path)
        if not self._is_running:
            remove_flight(self.path)
            remove_request(self.path)
            self._folder.release()

    def _write_outputs(self, folder: Folder, outputs: Sequence[Output], update: Update) -> None:
        for output in outputs:
            with self._boundary:
                folder.write(partial(output.write, update=update))

    def _write_whole(
        self, job: Job, folder: Folder, outputs: Sequence[Output], update: Update
    ) -> None:
        own = None if self._home else update.report
        with job.spending():
            whole = job.whole(self.job_path, own, is_last=not self._is_running)
            if whole and whole.processes[0].pid == update.report.processes[0].pid:
                self._write_outputs(folder, outputs, replace(update, report=whole))
            elif whole:  # the counts of objects are not its main process's
                self._write_outputs(
                    folder, outputs, Update(whole, whole.step, None, (), update.device_blocks)
                )
        if own and job.has_parts:
            self._covered_at = monotonic()

    def _report_to_job(self, update: Update) -> None:
        """A rank writes the whole job's report if nobody else does."""
        lock, is_last = self._lock, not self._is_running
        if self._home is None:
            return
        if self.path != self._home:  # a rank of another job has that name
            self._covered_at = -math.inf
            if lock:
                lock.give_up()
            return
        # As it ends it looks twice, since the last of the others may have ended in between.
        for _ in range(1 + is_last):
            if lock and (job := lock.take(is_last)):
                if lock.is_first_holder:
                    self._announce(lock.folder.path)
                self._write_whole(job, lock.folder, self._job_outputs, update)
                if is_last:
                    lock.give_up()
                if not job.is_running:
                    break
        if lock or is_held(self._base):
            self._covered_at = monotonic()

    @staticmethod
    def _announce(path: Path) -> None:
        if path != Publisher._last_said:
            Publisher._last_said, where = path, plain(name_of(path))
            say(logging.INFO, f"leakwatch: watching; report and TensorBoard events in {where}")
