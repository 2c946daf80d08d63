"""The watch on a program that knows nothing of it."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from functools import partial
from pathlib import Path

from leakwatch import startup
from leakwatch.attachment import Attachment
from leakwatch.probes import ranks
from leakwatch.report import Finding
from leakwatch.run.member import Subject
from leakwatch.run.publisher import Publisher
from leakwatch.settings import read_variable
from leakwatch.startup.interruption import StopSignal, interrupt_main_thread
from leakwatch.support.files import write_bytes
from leakwatch.transports import refusals, routes
from leakwatch.transports.spool import find_ancestors_spool


class ProgramWatch(Attachment):
    stop_signal: StopSignal | None = None  # of a rank

    def hear_limit_is_imminent(self, is_across_steps: bool) -> None:
        # A callback in the program stops it more gently.
        if self.session and self.session.members == (self,) and not self.should_stop:
            super().hear_limit_is_imminent(is_across_steps=True)  # Ctrl-C works within a step too
            if self.should_stop:
                if self.stop_signal:
                    self.stop_signal.give()
                interrupt_main_thread()

    def stop_with_other_ranks(self, rank: ranks.Rank | None) -> None:
        if rank and self.publisher and self.settings.stop_before_limit:
            self.stop_signal = StopSignal(self.publisher.job_path, self.hear_another_rank_stops)

    def hear_another_rank_stops(self) -> None:
        if not self.should_stop:
            self.should_stop = True
            interrupt_main_thread()


def _call_by_name(name: str, folder: str, finding: Finding) -> None:
    """The hook's module is the program's, so it is not imported ahead of the program's own imports."""
    sys.path.append(folder)
    try:
        hook = pkgutil.resolve_name(name)
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
    hook(finding)


def subfolder_name() -> str:
    return re.sub(r"[^\w.-]", "-", startup.program_name(sys.orig_argv[1:]))


def watch_program(note: str | None) -> None:
    """With a `note`, it keeps the run's folder in that file. Otherwise it is one part of a job."""
    hook = read_variable("LEAKWATCH_ON_FINDING")
    on_finding = partial(_call_by_name, hook, os.getcwd()) if hook else None
    watch = ProgramWatch({"on_finding": on_finding}, counts_steps=False, is_inferred=True)
    rank = ranks.current()
    if not note:
        # The job has gone on to another program, so an earlier one's failure has not ended it.
        refusals.clear(find_ancestors_spool())
        name = startup.program_name(sys.orig_argv[1:])
        folder = Path(os.environ[startup.JOB_FOLDER])
        with watch.boundary:
            publisher = Publisher(folder, rank, watch.boundary, subfolder_name())
            watch.given_publisher, watch.subject = publisher, Subject(None if rank else name)
    watch.start()
    os.environ.pop(startup.SPOOL, None)  # that of a launcher above it
    if spool := routes.offered:
        os.environ[startup.SPOOL] = spool
    if not watch.publisher:
        return
    os.environ[startup.JOB_FOLDER] = str(watch.publisher.job_path)
    watch.stop_with_other_ranks(rank)
    if note:
        watch.publisher.on_new_folder = write_note = partial(_write_note, note)
        with watch.boundary:
            write_note(watch.publisher.path)


def _write_note(note: str, folder: Path) -> None:
    write_bytes(note, os.fsencode(folder))
