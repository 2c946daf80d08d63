"""A process under `leakwatch attach`, from the first account of its memory to the last report."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from leakwatch.analysis.usage.answers import PATIENCE_SECONDS, unanswered
from leakwatch.attach.entrances import BLOCKED, Entrance, Entrances
from leakwatch.attach.orders import Orders
from leakwatch.attach.remote.errors import NotPython
from leakwatch.cli.command_watch import CommandWatch
from leakwatch.cli.common import show
from leakwatch.cli.finding_runs import folder_of_process
from leakwatch.outputs.console import Console
from leakwatch.outputs.phrases import first_few, plain
from leakwatch.outputs.usage_now import usage_now
from leakwatch.probes import exits, limits, liveness
from leakwatch.report import Report
from leakwatch.run.asking import Asker
from leakwatch.settings import Settings
from leakwatch.support.boundary import Boundary
from leakwatch.support.clock import monotonic, real_seconds
from leakwatch.support.messages import say, wait_for_messages
from leakwatch.transports import routes
from leakwatch.transports.requests import next_request
from leakwatch.transports.spool import published_spool, remove_spool_of

# Between two turns of the loop, while something is awaited and otherwise. The second is also how
# soon a new child is seen.
HURRIED_SECONDS, CALM_SECONDS = 0.02, 0.5
# A watch gets this long to write its last report and leave. A program that keeps the GIL delays that.
LEAVING_SECONDS = 15.0


class AttachedRun:
    def __init__(self, pid: int, settings: Settings, seconds: float | None, as_json: bool) -> None:
        self._pid, self._identity, self._settings = pid, liveness.identity_of(pid), settings
        self._ends_at, self._as_json = monotonic() + (seconds or math.inf), as_json
        self._is_interrupted = False
        self.status: int | None = None  # negative for a signal; it may stay unknown
        exits.follow(pid)
        self._heard: set[object] = set()  # the findings that `on_finding` has had
        self._told: set[str] = set()
        self._boundary = Boundary()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
                signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, _: object) -> None:
        """A second Ctrl-C ends the command at once, which takes the watch out too."""
        self._is_interrupted = True
        signal.signal(number, signal.SIG_DFL)

    @property
    def _goes_on(self) -> bool:
        # With no identity it ended as we began, and its pid may be given to another process.
        if self._identity is None or liveness.exists(self._identity) is False:
            return False
        return not self._is_interrupted and monotonic() < self._ends_at

    def watch(self) -> tuple[Path, Report]:
        """If a watch that it has joined ends before the process does, it starts its own."""
        while True:
            with contextlib.ExitStack() as turn:
                turn.enter_context(_one_at_a_time(self._pid))
                if (folder := folder_of_process(self._pid)) is None:
                    return self._start_watch(turn.close)
            last = self._join(folder)
            self._wait_until(lambda: folder_of_process(self._pid) is None, 2 * CALM_SECONDS)
            if not self._goes_on:
                return folder, last

    def _join(self, folder: Path) -> Report:
        say(logging.INFO, f"leakwatch: joining the watch that reports to {plain(str(folder))}")
        asker, console = Asker(folder), Console(say)
        asker.ask()
        self._show_usage(asker.wait_for_answers())
        while True:
            is_last, report = not self._goes_on, asker.read()
            console.update(report, monotonic(), may_wait=not is_last)
            self._call_hook(report)
            if is_last or report.has_ended:
                return report
            self._wait_until(lambda: not self._goes_on, 2 * CALM_SECONDS)

    def _start_watch(self, let_others_join: Callable[[], None]) -> tuple[Path, Report]:
        settings, limits.watched_pid = self._settings, self._pid
        watch = CommandWatch(replace(settings, on_finding=None))
        watch.begin(self._pid, self._identity)
        try:
            orders = Orders(
                liveness.own_identity(),
                routes.offered or "",
                str(watch.folder),
                next_request(),
                snapshots=settings.snapshots,
                ignore=settings.ignore,
                memory_limit=settings.memory_limit,
                stop_before_limit=settings.stop_before_limit,
                send_to=settings.send_to,
            )
            with contextlib.closing(Entrances(self._pid, orders)) as entrances:
                self._enter(entrances)
                let_others_join()
                self._follow(entrances, Asker(watch.folder), orders.request)
            self._wait_for_leaving(entrances)
        finally:
            self._has_ended()
            last, _ = watch.close(self.status or 0)
        self._call_hook(last)
        if liveness.exists(self._identity) is False:
            remove_spool_of(self._identity)
        return watch.folder, last

    def _enter(self, entrances: Entrances) -> None:
        """Returns once each program has a watch, has refused one, or is blocked."""

        def is_settled(each: Entrance) -> bool:
            if each.is_entered:
                return not each.is_program or published_spool(each.pid) is not None
            return not (each.is_waiting and each.is_program) or each.is_blocked

        def are_settled() -> bool:
            entrances.follow()
            return not self._goes_on or all(map(is_settled, entrances.by_pid.values()))

        entrances.search()
        self._wait_until(are_settled, PATIENCE_SECONDS)
        self._tell_of_outsiders(entrances)

    def _follow(self, entrances: Entrances, asker: Asker, request: int) -> None:
        asker.ask(request)
        shown: set[int] | None = None  # the programs that were inside at the last account
        asked_at = searched_at = monotonic()
        while self._goes_on:
            entrances.follow()
            if monotonic() - searched_at >= CALM_SECONDS:
                searched_at = monotonic()
                entrances.search()
                self._tell_of_outsiders(entrances)
            inside = {it.pid for it in entrances.by_pid.values() if it.is_program and it.is_entered}
            is_awaited = shown is None or (self._pid in inside - shown)
            if is_awaited or self._settings.on_finding:
                with contextlib.suppress(OSError, ValueError):  # the folder may have been deleted
                    report = asker.read()
                    self._call_hook(report)
                    heard = {it.pid for it in report.processes if it.watched == "inside"}
                    # A new watch takes a few readings to list its workers.
                    called = {it.pid for it in entrances.by_pid.values() if it.is_called}
                    is_listed = called <= {it.pid for it in report.processes}
                    is_whole = inside <= heard and is_listed and not unanswered(report, request)
                    is_late = shown is None and monotonic() - asked_at > PATIENCE_SECONDS
                    if is_awaited and (is_whole or is_late):
                        shown = inside
                        self._show_usage(report)
            self._wait_until(self._has_ended, 5 * HURRIED_SECONDS if is_awaited else CALM_SECONDS)

    def _has_ended(self) -> bool:
        """Before Linux 6.15, its exit status can be read only until its parent has asked for it."""
        if self.status is None:
            self.status = exits.status_of(self._identity)
        return not self._goes_on

    def _wait_for_leaving(self, entrances: Entrances) -> None:
        self._wait_until(lambda: not entrances.still_watched, LEAVING_SECONDS)
        if pids := entrances.still_watched:
            names = first_few(list(map(str, pids)))
            say(logging.INFO, f"leakwatch: the watch leaves process {names} once that runs Python")

    @staticmethod
    def _wait_until(condition: Callable[[], object], most_seconds: float) -> None:
        deadline = monotonic() + most_seconds
        while not condition() and monotonic() < deadline:
            time.sleep(real_seconds(HURRIED_SECONDS))

    def _tell_of_outsiders(self, entrances: Entrances) -> None:
        """Says why a process is watched from outside. Workers often wait, and most children are no Python."""
        has_python = any(each.is_python for each in entrances.by_pid.values())
        for each in entrances.by_pid.values():
            is_root = each.pid == self._pid
            if isinstance(each.refusal, NotPython) and (has_python or not is_root):
                continue
            why = str(each.refusal or "") or BLOCKED * (each.is_blocked and each.is_program)
            kind = why.replace(str(each.pid), "")
            if why and kind not in self._told and liveness.exists(each.identity):
                self._told.add(kind)
                heading = f"leakwatch: watching process {each.pid} from outside, with no lines or holders."
                say(logging.WARNING, plain(f"{heading} {why}"))

    def _show_usage(self, report: Report) -> None:
        wait_for_messages()
        show(usage_now(report), err=self._as_json)

    def _call_hook(self, report: Report) -> None:
        """Here, and not in the program, which may not be able to import it."""
        hook = self._settings.on_finding
        for finding in report.findings:
            if hook and (key := (finding.key, finding.verdict)) not in self._heard:
                self._heard.add(key)
                self._boundary.call_hook(partial(hook, finding))


@contextlib.contextmanager
def _one_at_a_time(pid: int) -> Iterator[None]:
    """Of two commands that start together, the second waits here, and then finds a watch to join."""
    with open(f"/proc/{pid}/status", "rb") as file:
        deadline = monotonic() + PATIENCE_SECONDS  # any user may take this lock
        while monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(real_seconds(HURRIED_SECONDS))
        yield
