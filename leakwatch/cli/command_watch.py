"""The watch that a command keeps itself: `attach` always, and `run` for a shell, a launcher or the like."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil

from leakwatch.attachment import Attachment
from leakwatch.outputs.report_file import read_report, write_report
from leakwatch.probes import ranks
from leakwatch.report import Report
from leakwatch.run.folder import default_path
from leakwatch.run.killed_run import as_ended
from leakwatch.run.member import Subject
from leakwatch.run.post_mortem import add_standing_failure
from leakwatch.run.publisher import Publisher
from leakwatch.settings import Settings
from leakwatch.support.messages import wait_for_messages
from leakwatch.transports import refusals, routes


class CommandWatch(Attachment):
    """Measures from outside what has no watch of its own, and merges the reports of what has."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, counts_steps=False)
        rank = ranks.current()  # srun may have started one of these on each host
        folder = settings.log_dir or default_path(rank and rank.launch)
        self.given_publisher = publisher = Publisher(folder, None, self.boundary)
        # Before the command starts, which is told where it is. The watch will tell of a failure.
        with contextlib.suppress(OSError):
            publisher.claim()
        wait_for_messages()
        self._publisher = publisher

    @property
    def folder(self) -> Path:
        return self._publisher.path

    def begin(self, pid: int, identity: str | None) -> None:
        self.subject = Subject(watched_pid=pid, watched_identity=identity)
        self.start()

    def close(self, status: int) -> tuple[Report, bool]:
        """The last report, and whether the command was killed. A negative `status` is a signal."""
        failure = refusals.standing_in(routes.offered)  # the spool goes with the watch
        self.stop(for_good=True)
        last = self.report
        with contextlib.suppress(OSError, ValueError):
            last = read_report(self.folder)  # with the programs' findings
            if status < 0 and last.processes[0].watched == "outside":  # no watch could say so
                write_report(self.folder, last := as_ended(last, status))
        last = add_standing_failure(self.folder, last, failure, status)
        return last, last.state == "killed" and not last.out_of_memory

    def hear_limit_is_imminent(self, is_across_steps: bool) -> None:
        """Programs with a watch of their own stop themselves."""
        if self.should_stop or (self.publisher and self.publisher.is_covered):
            return
        super().hear_limit_is_imminent(is_across_steps=True)
        if self.should_stop and sys.platform == "win32":
            os.kill(0, signal.CTRL_C_EVENT)  # to all in this console; we ignore it
        elif self.should_stop:
            with contextlib.suppress(psutil.Error):
                command = psutil.Process(self.subject.watched_pid)
                for each in (*command.children(recursive=True), command):
                    with contextlib.suppress(psutil.Error):
                        each.send_signal(signal.SIGINT)
