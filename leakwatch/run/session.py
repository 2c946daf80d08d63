"""The watch on a run: one thread that ticks the monitor, gathers the workers and publishes."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import ClassVar

from leakwatch import startup
from leakwatch.analysis.forecast import Pace
from leakwatch.analysis.job import largest_first, with_ranks
from leakwatch.analysis.merge import merge, with_death
from leakwatch.attach import entry
from leakwatch.model.flight import Raised
from leakwatch.model.readings import ObjectCounts
from leakwatch.outputs.console import Console
from leakwatch.probes import (
    code,
    ranks,
    recorder,
)
from leakwatch.probes.census import Census
from leakwatch.process import agent  # noqa: F401 - forked workers share the loaded agent
from leakwatch.process.monitor import Monitor
from leakwatch.process.steps import ImportedSteps
from leakwatch.process.usage import Usage
from leakwatch.report import Report
from leakwatch.run.children import ChildProcesses
from leakwatch.run.limit_response import LimitResponse
from leakwatch.run.limit_watch import LimitWatch
from leakwatch.run.member import Member, publishers_of
from leakwatch.run.publishers import Publishers
from leakwatch.support.background import BackgroundThread
from leakwatch.support.boundary import Boundary
from leakwatch.support.budget import Budget
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.support.forks import register_at_fork
from leakwatch.support.messages import say, wait_for_messages
from leakwatch.transports.ray.cluster import Cluster

# A report is made this often, and at once when this process's findings change or memory leaps.
REPORT_SECONDS = 3.0
# The second report comes sooner, but not at once: a program may begin by clearing its log folder.
SECOND_REPORT_SECONDS = 1.0
# Two censuses give the first diff, and a finding gets a third. The rest come as their budget allows.
CENSUS_SECONDS = 4.0
CENSUS_SHARE = 0.0005
PACE_SECONDS = 60.0
# Workers are told the step this often, since their rates per step are no more exact than that.
# Until the first step, the program's imports are looked at as often for a library that counts them.
CLOCK_SECONDS = 0.25
# The end of training waits this long at most for an explanation under way, and the last report.
LAST_WORDS_SECONDS = 10.0
# After a second call there may well be a third, and what it keeps may be made before it begins. So
# a trace and the workers' watches go on for this long. For the trace, only CPU time counts, so that
# it lasts while a notebook waits for the next cell.
LINGER_SECONDS = 60.0
WORKERS = "the workers"

Stack = tuple[tuple[str, int], ...]  # files and lines, innermost first


class Session:
    """It serves the calls that follow each other in a process, and follows growth across them.

    All of it but `end` runs on `watch_thread`.
    """

    current: ClassVar[Session | None] = None  # while it has members
    latest: ClassVar[Session | None] = None

    @classmethod
    def for_call(cls, member: Member, stack: Stack | None, boundary: Boundary) -> Session:
        """`stack` is where the program starts a new watch, and None for one that it uses again.

        One from a new place may be other work altogether, which is not handed an earlier finding.
        """
        if cls.current:
            return cls.current
        last = cls.latest
        is_new = last is not None and stack is not None and last._is_new_place(stack)
        if last and (
            last._snapshots != member.settings.snapshots
            or last._has_run_out
            or (is_new and (last._last.findings or last._last.ignored))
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
        """Telling whose a file is reads packages' metadata, so that is left until stacks differ."""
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
        self.children = ChildProcesses()
        self.children.descendants.helper = first.subject.helper_pid
        self.rank: int | None = None
        self._subject = first.subject
        self._boundary = boundary
        self._monitor = Monitor(first.progress, boundary, True, always, watch_thread.sleeper)
        self._imported_steps = ImportedSteps()
        self._limits = LimitWatch(self.children)
        self._last = Report()
        self._console = Console(
            say, lambda: self._limits.uses(self._last), self._limits.leakwatch_bytes
        )
        self._cluster = Cluster()
        self._response = LimitResponse(
            self._limits, self._monitor, self._console, self._cluster, boundary
        )
        self._old_error = 0
        self._census, self._census_budget = Census(), Budget(CENSUS_SHARE, 0.05)
        self._censuses = self._census_tries = 0
        self._next_tick = 0.0
        self._started = timestamp()
        self._next_report, self._next_census = 0.0, monotonic() + CENSUS_SECONDS / 2
        self._published_standing: object = None
        self._steps: deque[tuple[float, int]] = deque(maxlen=int(PACE_SECONDS / REPORT_SECONDS))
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
            member.stop(for_good=True, error=None if id(error) == self._old_error else error)
        watch_thread.wait()  # a member's own wait for its end may have been cut short
        if self._left_at:
            watch_thread.submit(self._retire)
            watch_thread.wait()
        else:
            Session.latest = None
        wait_for_messages()

    def _retire(self) -> None:
        if self._left_at:
            self._boundary.run(self._release)
        if Session.latest is self and not self.members:
            Session.latest = None

    def join(self, member: Member) -> None:
        if not self.members:
            Session.current = self
            error = id(getattr(sys, "last_value", None))
            if error != self._old_error:  # its traceback now holds what a failed call had
                self._old_error, self._monitor.usage = error, Usage()
        self.members += (member,)
        self._monitor.clock.mark(member.progress)
        self._infer_steps()
        self._steps.clear()
        self._next_tick = 0.0
        if len(self.members) == 1:
            self._calls, self._left_at = self._calls + 1, None
            self._limits.flight = None  # workers that have ended since the last call did not die
            self._limits.deaths.vanished.clear()
            self._boundary.attempt(WORKERS, partial(self.children.open, member.progress))
            recorder.start(self.children.spool_path)
        if member.publisher and member.publisher.is_part:
            self.children.stand_apart()
        recorder.follow_steps(member.progress)
        is_first = self._monitor.vitals is None
        if is_first:
            self._monitor.read()
        self._publish(is_brief=is_first)

    def leave(self, member: Member, may_return: bool, raised: Raised | None) -> None:
        """With `may_return`, the workers may serve another call."""
        is_last, lingers = self.members == (member,), self._calls > 1
        try:
            with self._boundary:
                if is_last:
                    self._monitor.pause(keep_trace=lingers)
            self._publish(leaving=member, raised=raised)
        finally:
            self.members = tuple(each for each in self.members if each is not member)
            if is_last:
                Session.current = None
                self._left_at = (monotonic(), time.process_time()) if lingers else None
                self._close(keep_workers=may_return and lingers)
            else:
                inner, outer = self._monitor.progress, self.members[-1].progress
                if outer.is_inferred and inner.step:  # it counts on from there
                    outer.step, outer.counts_steps = inner.step, True
                self._monitor.clock.mark(outer)
                recorder.follow_steps(outer)
            self._infer_steps()

    def _release(self) -> None:
        self._left_at = None
        self._monitor.disarm()
        self._close(keep_workers=False)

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
            self._close(keep_workers=False)
        return LINGER_SECONDS / 4

    def _close(self, keep_workers: bool) -> None:
        if not keep_workers:
            recorder.stop()
        self.children.close(keep_workers)
        self._cluster.close(keep_workers)

    def _infer_steps(self) -> None:
        """The stand-ins stay to the end, since `torch.compile` would compile again if they went."""
        if not self.members:
            self._imported_steps.restore()
        elif self._monitor.progress.is_inferred:
            self._imported_steps.count_into(self._monitor.progress)

    def _when_idle(self) -> float | None:
        if not self.members:
            return self._boundary.attempt("the wait for another call", self._linger)
        with self._boundary:
            self._infer_steps()
            self.children.tell(self._monitor.progress)
            self._cluster.tell(self._monitor.progress)
            if monotonic() >= self._next_tick:
                self._next_tick = monotonic() + REPORT_SECONDS  # after a fault
                self._next_tick = self._tick() + monotonic()
            if monotonic() >= self._limits.next_look:
                self._response.look(self.members, self._last)
                if self._limits.has_news_since(self._last):
                    self._publish()
                else:
                    self._response.act(self.members, has_reported=False)
        progress = self._monitor.progress
        is_hurried = self.children.size or (progress.is_inferred and not progress.step)
        due = min(self._next_tick, self._limits.next_look)
        return min(due - monotonic(), CLOCK_SECONDS if is_hurried else math.inf)

    def _tick(self) -> float:
        monitor = self._monitor
        self._boundary.attempt(WORKERS, partial(self.children.tick, monitor.progress))
        monitor.children = self.children.size
        wait = monitor.tick()
        has_news = monitor.findings_signature != self._published_standing or monitor.line_stats
        # Half a wait early, so that reports ride on the wake-ups that readings need anyway.
        if has_news or monotonic() + wait / 2 >= self._next_report:
            self._publish(self._take_census())
        return min(wait, REPORT_SECONDS)

    def _take_census(self) -> ObjectCounts | None:
        monitor = self._monitor
        owed = 2 + monitor.has_findings  # one that a busy machine cuts short is tried once more
        is_owed = self._censuses < owed and self._census_tries < 2 * owed
        if monotonic() < self._next_census or not (is_owed or self._census_budget.is_open):
            return None
        if monitor.is_explaining:
            return None
        self._next_census = monotonic() + CENSUS_SECONDS
        self._census_tries += 1
        with self._census_budget.spending():
            count = self._boundary.attempt("the counts of objects", self._census.take)
        self._censuses += count is not None
        return count

    def _publish(
        self,
        count: ObjectCounts | None = None,
        leaving: Member | None = None,
        is_brief: bool = False,
        raised: Raised | None = None,
    ) -> None:
        """A brief report leaves the workers to the next, since training is waiting for it."""
        wait = SECOND_REPORT_SECONDS if is_brief else REPORT_SECONDS
        self._next_report = monotonic() + wait
        self._published_standing = self._monitor.findings_signature
        report, progress = self._gather(is_brief), self._monitor.progress
        self._last, finished = report, replace(report, state="finished")
        if raised and (flight := self._limits.flight):
            examine = partial(self._limits.deaths.examine_error, raised, flight, report)
            found = self._boundary.attempt("the post-mortem", examine)
            finished = with_death(finished, found, self._ignore)
        self._has_run_out = finished.out_of_memory is not None
        stats, self._monitor.line_stats = self._monitor.line_stats, []
        publishers = publishers_of(self.members)
        for publisher in publishers:
            publisher.speaks_for_job = publisher is publishers[0]
            is_over = all(each is leaving for each in self.members if each.publisher is publisher)
            publisher.publish(finished if is_over else report, progress, count, stats)
            if self.children.size and not startup.is_supervised():
                self.children.name_folder(publisher.path)
        is_over = self.members == (leaving,)
        entry.post_upwards(finished if is_over else report)
        if is_over and publishers:
            publishers[0].wait()  # only now may it find that the run has parts
        if publishers and publishers[0].is_covered:
            self._console.tell_only_of_death(finished if is_over else report)
        else:
            self._console.update(finished if is_over else report, monotonic())
        for member in self.members:
            member.receive(finished if member is leaving else report)
        if not leaving:
            self._response.act(self.members, has_reported=True)

    def _gather(self, is_brief: bool) -> Report:
        progress, now = self._monitor.progress, monotonic()
        attempt = self._boundary.attempt
        own = self._response.look(self.members, self._last)
        self._monitor.read_peak()
        node, host, gauge = own.name, own.host, self._limits.tightest
        nodes = [replace(own, limit=gauge.limit) if gauge else own]
        far = attempt("Ray's actors", partial(self._cluster.gather, self.members, progress)) or ()
        known = {part.processes[0].pid for part in far if any(n.host == host for n in part.nodes)}
        workers = (
            None if is_brief else attempt(WORKERS, partial(self.children.gather, progress, known))
        )
        if self._subject.watched_pid:
            near = with_ranks(largest_first(workers or (), self._subject.watched_pid), None, node)
        else:
            self.rank = ranks.number_now(self.rank)
            main = self._monitor.report("main", command=self._subject.command)
            near = with_ranks([main, *(workers or ())], self.rank, node)

        self._steps.append((now, progress.step))
        then, steps_then = self._steps[0]
        speed = (progress.step - steps_then) / (now - then) if now > then else None
        pace = (
            Pace(progress.step, speed, progress.planned_steps) if progress.counts_steps else Pace()
        )
        parts = [replace(near[0], nodes=tuple(nodes)), *near[1:], *far]
        report = merge(parts, self._ignore, pace, self._last.findings)
        found = self._limits.deaths.out_of_memory or report.out_of_memory
        return replace(
            with_death(report, found, self._ignore), started=self._started, updated=timestamp()
        )

    @property
    def _ignore(self) -> list[str]:
        return [pattern for member in self.members for pattern in member.settings.ignore]


def _users_line(stack: Stack) -> tuple[str, int] | None:
    """The innermost line of the user's own."""
    return next((place for place in stack if code.is_users(place[0])), None)


def _when_idle() -> float | None:
    return Session.latest._when_idle() if Session.latest else None


def _forget_in_child() -> None:
    Session.current = Session.latest = None


# Watches start and end on this one thread, in order, so sessions need no lock.
watch_thread = BackgroundThread(_when_idle, LAST_WORDS_SECONDS)
register_at_fork(after_in_child=_forget_in_child)
