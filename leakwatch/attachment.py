"""What every adapter is built on: start, count and stop.

A fault of ours must not reach training, and an exception of the program's own must. So the calling
thread only notes where it is, and waits while the watch's thread does the work within the boundary.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from leakwatch import startup
from leakwatch.analysis.forecast import is_imminent
from leakwatch.analysis.roster import fallen_silent
from leakwatch.analysis.usage.answers import PATIENCE_SECONDS, unanswered
from leakwatch.attach import entry
from leakwatch.libraries.ipython import CELL_ENDED
from leakwatch.model.flight import Raised
from leakwatch.outputs.scalars import headline
from leakwatch.outputs.shown import ShownReport
from leakwatch.outputs.text import silence
from leakwatch.outputs.usage_now import RunAccounts
from leakwatch.probes import gymnasium_workers, ipython_shell, liveness, ranks
from leakwatch.probes.errors import BROKEN_OFF, describe_error
from leakwatch.process.progress import Progress
from leakwatch.report import Report
from leakwatch.run.member import Subject
from leakwatch.run.publisher import Publisher
from leakwatch.run.session import Session, Stack, watch_thread
from leakwatch.settings import Options, Settings, unknown_variables
from leakwatch.support.background import BackgroundThread
from leakwatch.support.boundary import Boundary
from leakwatch.support.buckets import Bucket
from leakwatch.support.clock import monotonic
from leakwatch.support.messages import say, wait_for_messages
from leakwatch.transports import routes
from leakwatch.transports.ray.connection import NamedActors
from leakwatch.transports.requests import next_request

ANSWER_LOOK_SECONDS = 0.02

_Call = tuple[int, int, object]  # the thread, frame and code that run a training loop


class Attachment:
    """One user's watch. It may be started again."""

    def __init__(
        self, options: Options | Settings, counts_steps: bool = True, is_inferred: bool = False
    ) -> None:
        self.settings = options if isinstance(options, Settings) else Settings.read(options)
        self.progress = Progress(counts_steps)
        self.progress.is_inferred = self._may_infer = is_inferred
        self.boundary = Boundary()
        self.publisher: Publisher | None = None
        self.given_publisher: Publisher | None = None  # by `leakwatch run`
        self.subject = Subject()
        self.actors: NamedActors | None = None
        self.session: Session | None = None
        self.should_stop = False
        self.can_stop = True  # whether the framework lets its adapter end the present call
        self.headline: dict[str, float] = {}
        self.loggers: Sequence[object] = ()
        self.logs_headline_to_events = False
        self._report = Report()
        self.first_step = 0  # of this call, which counts on from the last one in its folder
        self._starts = 0
        self._started_in: int | None = None  # a pid, until it is told to stop
        self._counted = 0
        self._call: _Call | None = None
        self._told: set[object] = set()
        self._hooks = BackgroundThread()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, in this process or another, has the settings and none of the state."""
        return Attachment, (self.settings, self.progress.counts_steps, self._may_infer)

    @property
    def report(self) -> Report:
        return ShownReport.of(self._report, self.publisher.path if self.publisher else None)

    def usage(self) -> RunAccounts:
        if (session := self.session) and self.is_running:
            deadline, request = (
                monotonic() + PATIENCE_SECONDS,
                next_request(session.collector.request),
            )
            watch_thread.submit(partial(self.boundary.run, session.ask, request))
            while self.is_running and unanswered(self._report, request) and monotonic() < deadline:
                time.sleep(ANSWER_LOOK_SECONDS)
        return RunAccounts.of(self._report)

    def is_within_its_call(self) -> bool:
        """Whether the loop that this was started for is still on the calling thread's stack."""
        return any(self._call == (threading.get_ident(), id(f), f.f_code) for f in _stack())

    def start(
        self,
        step: int | None = None,
        steps_to_go: int | None = None,
        framework_dir: Callable[[], str | Path | None] = lambda: None,
        within: tuple[str, ...] = (),
        rank: ranks.Rank | None = None,
        subfolder: str = "leakwatch",
    ) -> None:
        """`step` is the framework's count, which is followed unless it has been set back.

        `within` names the framework's functions that run the loop. Its end hook is skipped on an
        exception, so a later watch ends this one if that call is gone.
        """
        self._counted = step or 0
        if not self.settings.enabled:
            entry.switch_off()
            return
        self.stop()
        self.should_stop, self._starts = False, self._starts + 1
        loop = next((each for each in _stack() if each.f_code.co_name in within), None)
        self._call = loop and (threading.get_ident(), id(loop), loop.f_code)
        _stop_abandoned(self._call)
        lines = _running_lines() if self._starts == 1 else None

        def join() -> None:
            self._join(lines, framework_dir, subfolder, rank or ranks.current(), step, steps_to_go)

        if self.settings.send_to:
            from leakwatch.run.tracking import before_watch

            before_watch(self.settings.send_to)
        try:
            self._started_in = os.getpid()
            watch_thread.submit(partial(self.boundary.run, join))
            self._wait_for_threads()
            # A guest's thread is not the program's, which may be using the envs' pipes.
            is_first = self._starts == 1 and not routes.is_guest()
            if is_first and self.session and gymnasium_workers.may_have_workers():
                ticket_for = self.session.collector.children.ticket_for
                self.boundary.run_on_own_thread(gymnasium_workers.send_tickets, ticket_for)
        except BaseException:  # the program's own exception; the end hook will not be called
            self.stop()
            raise

    def _join(
        self,
        lines: Stack | None,
        framework_dir: Callable[[], str | Path | None],
        subfolder: str,
        rank: ranks.Rank | None,
        step: int | None,
        steps_to_go: int | None,
    ) -> None:
        for warning in () if self.session else unknown_variables():
            say(logging.WARNING, warning)
        if self._call and (shell := ipython_shell.shell()):
            shell.events.register(CELL_ENDED, _after_cell)
        entry.stop_agent()
        stack = lines and tuple((ipython_shell.cell_name(file), line) for file, line in lines)
        session = Session.for_call(self, stack, self.boundary)
        if session is not self.session:
            self.session, self.publisher = session, self.given_publisher
        session.collector.rank = rank and rank.number
        self.publisher = self._choose_publisher(session, framework_dir, subfolder, rank)
        progress, (last_step, last_cycle) = self.progress, self.publisher.reached
        self.first_step = progress.step = max(progress.step, last_step, step or 0)
        progress.cycle = max(progress.cycle, last_cycle)
        progress.planned_steps = None if steps_to_go is None else progress.step + steps_to_go
        session.join(self)

    @property
    def is_running(self) -> bool:
        return self.session is not None and self.session.is_ours and self in self.session.members

    @property
    def send_to(self) -> set[str]:
        """The trackers that get the headline figures from any watch in this process. An adapter does
        not give them to those again."""
        members = self.session.members if self.session else ()
        return {tracker for each in members for tracker in each.settings.send_to}

    def follow(self, step: int) -> None:
        """Counts the steps that the framework has made since `start`, or since the last call."""
        progress = self.progress
        progress.step += step - self._counted
        self._counted = step
        if progress.request_reading is not None:
            progress.advance(0)

    def stop(self, for_good: bool = False, error: BaseException | None = None) -> None:
        """`error` is what has ended the run, if anything has. `for_good` lets its workers go."""
        self._stop(for_good, partial(describe_error, error) if error is not None else None)

    def stop_at_exit(self, error: BaseException | None) -> None:
        """With no `error`, a loop that never reached its end hook was left by one that was caught."""
        if error is None and self._call:
            self._stop(True, lambda: BROKEN_OFF)
        else:
            self.stop(for_good=True, error=error)

    def _stop(self, for_good: bool, describe: Callable[[], Raised | None] | None) -> None:
        if self._started_in == os.getpid():
            watch_thread.submit(partial(self.boundary.run, self._leave, for_good, describe))
            self._started_in = None
            self._wait_for_threads()
            if self.is_running:
                self._tell_if_silent()

    def _tell_if_silent(self) -> None:
        """The watch's own thread is stuck, so this one speaks for it."""
        last = self._report
        if last.updated and liveness.state_of(True, last.updated) == "silent":
            self._report = fallen_silent(last)
            if not startup.is_supervised():  # then `leakwatch run` says it
                say(logging.WARNING, f"leakwatch: {silence(self._report.processes[:1])}")
                wait_for_messages()

    def _leave(self, for_good: bool, describe: Callable[[], Raised | None] | None) -> None:
        if self.session and self.is_running:
            raised = None
            with self.boundary:
                raised = describe() if describe else None
            if self.publisher:
                self.publisher.reached = self.progress.step, self.progress.cycle
            self.session.leave(self, not for_good, raised)

    def _wait_for_threads(self) -> None:
        watch_thread.wait()
        self._hooks.wait()
        if self.publisher:
            self.publisher.wait()
        wait_for_messages()

    def receive(self, report: Report) -> None:
        """Called on the watch's thread with each new report."""
        self._report, self.headline = report, headline(report)
        is_growing = any(each.active for each in (*report.findings, *report.ignored))
        if is_growing and report.state == "running" and is_imminent(report.forecast):
            self.hear_limit_is_imminent(is_across_steps=True)
        keys = {(finding.key, finding.verdict): finding for finding in report.findings}
        fresh, self._told = [keys[key] for key in keys if key not in self._told], set(keys)
        if hook := self.settings.on_finding:
            for finding in fresh:
                call = partial(self.boundary.call_hook, partial(hook, finding))
                self._hooks.submit(call, key=(finding.key, finding.verdict))

    def hear_limit_is_imminent(self, is_across_steps: bool) -> None:
        """Stops only for a rise across steps: a phase that is over by the next step has fitted."""
        if (
            is_across_steps
            and self.settings.stop_before_limit
            and self.can_stop
            and not self.should_stop
        ):
            self.should_stop = True
            say(
                logging.WARNING, "leakwatch: stopping training, as its limit is about to be reached"
            )

    def _choose_publisher(
        self,
        session: Session,
        framework_dir: Callable[[], str | Path | None],
        subfolder: str,
        rank: ranks.Rank | None,
    ) -> Publisher:
        wanted = self.settings.log_dir
        for other in session.members:
            if other.publisher and wanted in (None, other.settings.log_dir):
                return other.publisher
        if self.publisher:
            return self.publisher
        if rank and not isinstance(wanted, Bucket):
            wanted = startup.job_folder_for(wanted)
        if wanted is None and (parent := framework_dir()) and "://" not in str(parent):
            wanted = Path(parent).absolute() / subfolder
        return session.publishers.for_folder(wanted, rank, self.boundary)


def _stack() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[1:]


def _running_lines() -> Stack:
    """The lines on the calling thread's stack, each once however deep a recursion is."""
    return tuple(dict.fromkeys((each.f_code.co_filename, each.f_lineno) for each in _stack()))


def _after_cell(result: Any) -> None:
    """A cell that is interrupted, or fails, skips its callbacks' end hooks, and the process lives on."""
    _stop_abandoned(None, getattr(result, "error_in_exec", None))
    if not Session.current:
        Boundary().run_on_own_thread(
            lambda: ipython_shell.shell().events.unregister(CELL_ENDED, _after_cell)
        )


def _stop_abandoned(new_call: _Call | None, error: BaseException | None = None) -> None:
    session = Session.current
    for member in session.members if session else ():
        if isinstance(member, Attachment) and member._call:
            is_ours = member._call[0] == threading.get_ident()
            # A new call may have been given the very frame of the one that ended.
            if is_ours and (member._call == new_call or not member.is_within_its_call()):
                member.stop(for_good=True, error=error)


class Adapter:
    """The part of a callback that its user sees."""

    _watch: Attachment

    @property
    def report(self) -> Report:
        """The latest report, at most a few seconds old."""
        return self._watch.report

    def usage(self) -> RunAccounts:
        """What takes the memory now, in each process and on each GPU. It waits for their answers.

        Once the watch has ended, it is the last that was taken.
        """
        return self._watch.usage()
