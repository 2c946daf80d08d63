"""A command under `leakwatch run`, from its start to its last report."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import click

from leakwatch import startup
from leakwatch.cli.common import show
from leakwatch.cli.supervisor import Supervisor, close_inherited_descriptors
from leakwatch.outputs import text
from leakwatch.outputs.report_file import read_report
from leakwatch.probes import liveness, ranks
from leakwatch.report import Report
from leakwatch.run.uploader_client import local_folder, wait_for_upload
from leakwatch.settings import Settings
from leakwatch.startup.command import Command
from leakwatch.support import background
from leakwatch.support.boundary import Boundary
from leakwatch.support.buckets import Bucket
from leakwatch.support.messages import say, wait_for_messages
from leakwatch.transports import refusals
from leakwatch.transports.spool import remove_spool_of


class WatchedRun:
    def __init__(
        self, command: Command, settings: Settings, environment: Mapping[str, str]
    ) -> None:
        """Starts the command. If this raises, it has not been started."""
        _require_threads()
        if not settings.log_dir:
            _require_working_folder()
        if isinstance(settings.log_dir, Bucket):
            # This process outlives the command, and its Python has the bucket's library.
            settings = replace(settings, log_dir=local_folder(settings.log_dir, ranks.current()))
            environment = {**environment, "LEAKWATCH_LOG_DIR": str(settings.log_dir)}
        self._has_hook = settings.on_finding is not None
        self._watch, self._send_to = None, settings.send_to
        with contextlib.ExitStack() as cleanup:
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="leakwatch-run-"))
            self._note = Path(scratch, "folder")
            if command.is_program:
                environment = startup.with_variables(environment, note=self._note)
            else:
                from leakwatch.cli.command_watch import CommandWatch  # a program's run needs none

                self._watch = CommandWatch(settings)
                environment = startup.with_variables(environment, folder=self._watch.folder)
            self._supervisor = Supervisor(command, environment)
            self._cleanup = cleanup.pop_all()

    def finish(self, as_json: bool) -> tuple[int, Report | None]:
        """Waits for the command. No fault of ours from here on changes its status, which is
        negative for a signal."""
        boundary, found, identity = Boundary(), None, liveness.identity_of(self._supervisor.pid)
        folder = None
        with boundary:
            close_inherited_descriptors(keeps_stdout=as_json or self._has_hook)
        with boundary:
            if self._watch:
                self._watch.begin(self._supervisor.pid, identity)
            else:
                background.BackgroundThread(self._tell_if_silent).submit(lambda: None)
        status = self._supervisor.wait()
        with boundary, self._cleanup:
            found, is_news = self._watch.close(status) if self._watch else self._close(status)
            if found and is_news:  # the program died before it could print this itself
                _show_last_report(found, status)
            remove_spool_of(identity)
            folder = self._watch.folder if self._watch else self._folder()
        with boundary:
            if found and as_json:
                click.echo(found.to_json())
        with boundary:
            wait_for_upload()
        with boundary:
            if found and folder and self._send_to:
                from leakwatch.cli.sending import finish_sending

                finish_sending(folder, found, self._send_to, status, bool(self._watch))
        wait_for_messages()
        return status, found

    def _last_report(self) -> tuple[Path, Report] | None:
        with contextlib.suppress(OSError, ValueError):  # the program could not write there
            if folder := self._folder():
                return folder, read_report(folder)
        return None

    def _folder(self) -> Path | None:
        with contextlib.suppress(OSError):
            return Path(os.fsdecode(self._note.read_bytes()))
        return None

    def _tell_if_silent(self) -> float | None:
        """Gives the seconds until it should look again."""
        _, last = self._last_report() or (None, None)
        if last and not last.has_ended and liveness.state_of(True, last.updated or 0) == "silent":
            say(logging.WARNING, f"leakwatch: {text.silence(last.processes[:1])}")
            return None
        return liveness.SILENT_SECONDS / 4

    def _close(self, status: int) -> tuple[Report | None, bool]:
        folder, last = self._last_report() or (None, None)
        if folder is None or last is None:
            return last, False
        failure = refusals.standing_in(str(self._note.parent))
        if last.has_ended and not failure:
            return last, False
        from leakwatch.run import post_mortem  # slow to load, and rarely needed

        if last.has_ended:
            return post_mortem.add_standing_failure(folder, last, failure, status), False
        return post_mortem.close_run(folder, status)


def _require_threads() -> None:
    """The command has the same limits. A watch with no thread would see only its start and its end."""
    has_run = background.new_lock()
    has_run.acquire()
    if not background.start_thread(has_run.release):
        raise RuntimeError("no thread can be started")
    has_run.acquire()


def _require_working_folder() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:  # which does not say what is missing
        raise FileNotFoundError("the working folder has been deleted") from None


def _show_last_report(found: Report, status: int) -> None:
    with contextlib.suppress(OSError):  # standard error may be broken
        show(f"leakwatch: {text.circumstances(found, status)}\n{text.diagnosis(found)}", err=True)
