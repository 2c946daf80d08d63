"""The watch on a run: one thread that ticks the monitor, runs the collector and publishes."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
from typing import TYPE_CHECKING, ClassVar

from leakwatch import startup
from leakwatch.model.flight import DeviceRefusal, Raised
from leakwatch.model.readings import ObjectCounts
from leakwatch.probes import (
    code,
    recorder,
)
from leakwatch.process import agent, device_failures  # noqa: F401 - forked workers share the agent
from leakwatch.process.census_schedule import CensusSchedule
from leakwatch.process.heights import Heights
from leakwatch.process.monitor import Monitor
from leakwatch.process.steps import ImportedSteps
from leakwatch.run.collector import Collector
from leakwatch.run.member import Member, publishers_of
from leakwatch.run.publishers import Publishers
from leakwatch.support.background import BackgroundThread
from leakwatch.support.boundary import Boundary
from leakwatch.support.clock import monotonic
from leakwatch.support.forks import register_at_fork
from leakwatch.support.messages import wait_for_messages
from leakwatch.transports import refusals, routes
from leakwatch.transports.spool import SpoolLink, find_ancestors_spool

if TYPE_CHECKING:
    from leakwatch.run.tracking import Tracking

# A report is made this often, and at once when this process's findings change or memory leaps.
REPORT_SECONDS = 3.0
# The second report comes sooner, but not at once: a program may begin by clearing its log folder.
SECOND_REPORT_SECONDS = 1.0
# Workers are told the step this often, since their rates per step are no more exact than that.
# Until the first step, the program's imports are looked at as often for a library that counts them.
INSTRUCT_SECONDS = 0.25
# While the processes' accounts of their memory come in, a report is made this often.
ANSWERS_SECONDS = 0.4
# The end of training waits this long at most for an explanation under way, and the last report.
LAST_REPORT_SECONDS = 10.0
# From the second watched call on, the trace and the workers' watches go on for this long after
# each call, since a search often allocates the next trial's data in between. For the trace only CPU
# time counts, so that it lasts while a notebook waits for the next cell.
LINGER_SECONDS = 60.0
# With `send_to`, the program's runs are looked for this often. A shorter one may be missed.
TRACKER_LOOK_SECONDS = 0.25

Stack = tuple[tuple[str, int], ...]  # files and lines, innermost first


class Session:
    """It serves the calls that follow each other in a process, and follows growth across them.

    All of it but `end` runs on `watch_thread`.
    """

    current: ClassVar[Session | None] = None  # while it has members
    latest: ClassVar[Session | None] = None
    tracking: ClassVar[Tracking | None] = None  # once a watch has had `send_to`

    @classmethod
    def for_call(cls, member: Member, stack: Stack | None, boundary: Boundary) -> Session:
        """The session for a watch that starts at `stack`, which is None if the watch is reused.

        A watch at a new line may be for other work, so it does not inherit an earlier finding.
        """
        if cls.current:
            return cls.current
        last = cls.latest
        is_new = last is not None and stack is not None and last._is_new_place(stack)
        if last and (
            last._snapshots != member.settings.snapshots
            or last._has_run_out
            or (is_new and (last.collector.last.findings or last.collector.last.ignored))
        ):
            atexit.unregister(last.end)
            last._retire()
        elif last and is_new:
            last._monitor.forget_sawtooth()
        session = cls.latest = cls.latest or cls(member, boundary)
        if stack is not None:
            session._stacks.add(stack)
        return session

    def _is_new_place(self, stack: Stack) -> bool:
        """Compares whole stacks first, since finding the user's line reads packages' metadata."""
        return stack not in self._stacks and _users_line(stack) not in map(
            _users_line, self._stacks
        )

    def __init__(self, first: Member, boundary: Boundary) -> None:
        self._snapshots = first.settings.snapshots
        always = self._snapshots == "always"
        self.publishers = Publishers()
        self._stacks: set[Stack] = set()  # from which its watches were started
        self._calls = 0
        self._has_run_out = False  # of memory; that report is left as it is
        self._left_at: tuple[float, float] | None = None  # in wall and CPU time, while it lingers
        self.members: tuple[Member, ...] = ()
        self._boundary = boundary
        self._monitor = Monitor(first.progress, boundary, True, always, watch_thread.sleeper)
        self.collector = Collector(self._monitor, first.subject, boundary)
        self._imported_steps = ImportedSteps()
        self._censuses = CensusSchedule(self._monitor, boundary.attempt)
        self._old_error = 0
        self._next_tick = self._next_report = 0.0
        self._published_signature: object = None
        self._pid = os.getpid()
        atexit.register(self.end)

    @property
    def is_ours(self) -> bool:
        """False for the copy that a forked child has."""
        return os.getpid() == self._pid

    def end(self) -> None:
        """On a thread of the program's: stops all that is running. The next call gets a new session."""
        atexit.unregister(self.end)
        if not self.is_ours:
            return
        # A framework skips its end hook on an error, which Python leaves here as it prints it.
        error = getattr(sys, "last_value", None)
        for member in self.members[::-1]:
            member.stop_at_exit(None if id(error) == self._old_error else error)
        watch_thread.wait()  # a member's own wait for its end may have been cut short
        if self._left_at:
            watch_thread.submit(self._retire)
            watch_thread.wait()
        else:
            Session.latest = None
        if tracking := Session.tracking:
            Session.tracking = None
            tracking.end()
        wait_for_messages()

    def _retire(self) -> None:
        if self._left_at:
            self._boundary.run(self._release)
        if Session.latest is self and not self.members:
            Session.latest = None

    def join(self, member: Member) -> None:
        if not self.members:
            Session.current, routes.hosts_watch = self, True
            error = id(getattr(sys, "last_value", None))
            if error != self._old_error:  # its traceback now holds what a failed call had
                self._old_error, self._monitor.heights = error, Heights()
        self.members += (member,)
        self._monitor.clock.mark(member.progress)
        self._infer_steps()
        self.collector.forget_pace()
        self._next_tick = 0.0
        if len(self.members) == 1:
            self._calls, self._left_at = self._calls + 1, None
            device_failures.begin_watch(self._monitor.clock)
            self.collector.open()
            recorder.start(self.collector.children.spool_path)
        if member.publisher and member.publisher.is_part:
            self.collector.children.declare_independent()
        recorder.follow_steps(member.progress)
        if member.settings.send_to and not member.subject.watched_pid:
            self._boundary.run(self._start_sending, member)
        is_first = self._monitor.vitals is None
        if is_first:
            self._monitor.read()
        self._publish(is_brief=is_first)

    def _start_sending(self, member: Member) -> None:
        from leakwatch.run.tracking import Tracking

        Session.tracking = Tracking.of_process()
        Session.tracking.join(member, self.collector.rank)

    def _look_for_tracker_runs(self) -> None:
        if Session.tracking and Session.tracking.look(self._monitor.progress.step):
            # The last to register is the first to run, and the watch must end before W&B does.
            atexit.unregister(self.end)
            atexit.register(self.end)

    def leave(self, member: Member, may_return: bool, raised: Raised | None) -> None:
        """With `may_return`, the workers may serve another call."""
        is_last, lingers = self.members == (member,), self._calls > 1
        try:
            with self._boundary:
                if is_last:
                    if not (raised and raised.resource):  # a post-mortem has its own account
                        self.collector.account_unasked(is_last=True)
                    self._monitor.pause(keep_trace=lingers)
            self._publish(leaving=member, raised=raised)
            if is_last and not self._has_run_out:
                self._hand_over_standing_failure()
        finally:
            self.members = tuple(each for each in self.members if each is not member)
            if is_last:
                Session.current, routes.hosts_watch = None, False
                self._left_at = (monotonic(), time.process_time()) if lingers else None
                if not (may_return and lingers):
                    self._close()
            else:
                inner, outer = self._monitor.progress, self.members[-1].progress
                if outer.is_inferred and inner.step:  # it counts on from there
                    outer.step, outer.counts_steps = inner.step, True
                self._monitor.clock.mark(outer)
                recorder.follow_steps(outer)
            self._infer_steps()

    def _hand_over_standing_failure(self) -> None:
        """Python does not tell its exit handlers the status. `leakwatch run` will learn it."""
        found = self.collector.standing_failure() if startup.is_program() else None
        device_failures.withdraw()
        if found:
            note = os.environ.get(startup.NOTE)
            folder = os.path.dirname(note) if note else find_ancestors_spool()
            refusals.save(folder, DeviceRefusal(found))

    def _release(self) -> None:
        self._left_at = None
        self._monitor.disarm()
        self._close()

    def _linger(self) -> float | None:
        """The seconds until the next look at whether another call may still come."""
        if self._left_at is None:
            return None
        waited, worked = monotonic() - self._left_at[0], time.process_time() - self._left_at[1]
        is_tracing = self._monitor.renew_trace()
        if waited >= LINGER_SECONDS:
            if not is_tracing or worked >= LINGER_SECONDS:
                self._release()
                return None
            self._close()
        return LINGER_SECONDS / 4

    def _close(self) -> None:
        recorder.stop()
        self.collector.close()

    def _infer_steps(self) -> None:
        """The counting descriptors stay to the end: removing them makes `torch.compile` recompile."""
        if not self.members:
            self._imported_steps.restore()
        elif self._monitor.progress.is_inferred:
            self._imported_steps.count_into(self._monitor.progress)

    def _when_idle(self) -> float | None:
        if not self.members:
            return self._boundary.attempt("the wait for another call", self._linger)
        collector, limits = self.collector, self.collector.limits
        with self._boundary:
            self._infer_steps()
            self.ask()
            collector.instruct()
            self._boundary.attempt("the tracker's runs", self._look_for_tracker_runs)
            if monotonic() >= self._next_tick or self._monitor.has_unread_first_step:
                self._next_tick = monotonic() + REPORT_SECONDS  # in case the tick raises
                self._next_tick = self._tick() + monotonic()
            if monotonic() >= limits.next_look:
                collector.look_at_limits(self.members)
                if limits.has_news_since(collector.last):
                    self._publish()
                else:
                    collector.respond_to_limits(self.members, has_reported=False)
        progress = self._monitor.progress
        is_hurried = collector.children.size or (progress.is_inferred and not progress.step)
        is_hurried = is_hurried or collector.awaits_answers
        due = min(self._next_tick, limits.next_look)
        if Session.tracking:
            due = min(due, monotonic() + TRACKER_LOOK_SECONDS)
        return min(due - monotonic(), INSTRUCT_SECONDS if is_hurried else math.inf)

    def ask(self, request: int = 0) -> None:
        """Takes up this request, or a new one in the run's folder. While answers are on their way,
        reports follow each other closely."""
        collector = self.collector
        request = max(request, *(each.request for each in publishers_of(self.members)), 0)
        if is_new := bool(self.members) and request > collector.request:
            collector.ask(request)
        is_due = monotonic() >= self._next_report - REPORT_SECONDS + ANSWERS_SECONDS
        if is_new or (is_due and collector.awaits_answers):
            self._publish()

    def _tick(self) -> float:
        monitor = self._monitor
        self.collector.read_children()
        wait = monitor.tick()
        self.collector.account_unasked(is_last=False)
        has_news = monitor.findings_signature != self._published_signature or monitor.line_stats
        # Half a wait early, so that reports ride on the wake-ups that readings need anyway.
        if has_news or monotonic() + wait / 2 >= self._next_report:
            self._publish(self._censuses.take_if_due())
        self.collector.count_children()  # last, so that the reading at the next step gets it
        return min(wait, REPORT_SECONDS)

    def _publish(
        self,
        counts: ObjectCounts | None = None,
        leaving: Member | None = None,
        is_brief: bool = False,
        raised: Raised | None = None,
    ) -> None:
        """With `is_brief` the workers are left out, since training is waiting for this report."""
        monitor, collector = self._monitor, self.collector
        self._next_report = monotonic() + (SECOND_REPORT_SECONDS if is_brief else REPORT_SECONDS)
        self._published_signature = monitor.findings_signature
        report = collector.collect(self.members, with_children=not is_brief)
        finished = collector.as_finished(self.members, raised)
        self._has_run_out = finished.out_of_memory is not None
        stats, monitor.line_stats = monitor.line_stats, []
        publishers = publishers_of(self.members)
        for publisher in publishers:
            publisher.is_first = publisher is publishers[0]
            publisher.on_request = watch_thread.sleeper.wake
            is_over = all(each is leaving for each in self.members if each.publisher is publisher)
            publisher.publish(finished if is_over else report, monitor.progress, counts, stats)
            if collector.children.size and not (startup.is_supervised() or routes.is_guest()):
                collector.children.note_folder(publisher.path)
        for publisher in publishers[:1]:
            collector.children.publish_folder(publisher.whole_path)
        whole = finished if self.members == (leaving,) else report
        if link := routes.far_link or (routes.upwards and SpoolLink(routes.upwards)):
            link.send(whole)
        if whole.has_ended and publishers:
            publishers[0].wait()  # only now may it find that the run has parts
        if publishers and publishers[0].is_covered:
            collector.console.tell_only_of_death(whole)
        else:
            collector.console.update(whole, monotonic())
        if tracking := Session.tracking:
            self._boundary.attempt("the tracker's runs", self._look_for_tracker_runs)
            with self._boundary:
                step, rank = monitor.progress.step, collector.rank
                tracking.publish(report, step, rank, self.members, leaving, finished)
        for member in self.members:
            member.receive(finished if member is leaving else report)
        if not leaving:
            collector.respond_to_limits(self.members, has_reported=True)


def _users_line(stack: Stack) -> tuple[str, int] | None:
    """The innermost line of the user's own."""
    return next((place for place in stack if code.is_users(place[0])), None)


def _when_idle() -> float | None:
    return Session.latest._when_idle() if Session.latest else None


def _forget_in_child() -> None:
    if Session.latest and routes.guest_in is not None:  # nobody would put them back later
        Session.latest._imported_steps.restore()
    Session.current = Session.latest = Session.tracking = None


# Watches start and end on this one thread, in order, so sessions need no lock.
watch_thread = BackgroundThread(_when_idle, LAST_REPORT_SECONDS)
register_at_fork(after_in_child=_forget_in_child)
