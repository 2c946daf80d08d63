"""`send_to` while a run lives: which report its trackers get, and when. Loaded only if that is set."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from leakwatch import startup
from leakwatch.libraries.trackers import TRACKER_TITLES
from leakwatch.outputs.report_file import read_report
from leakwatch.outputs.scalars import headline
from leakwatch.probes import liveness
from leakwatch.report import Report
from leakwatch.run import post_mortem
from leakwatch.run.last_diagnosis import tell_if_no_run, undelivered
from leakwatch.run.member import Member
from leakwatch.run.publisher import Publisher
from leakwatch.run.uploader_client import send_if_killed
from leakwatch.support.budget import Budget
from leakwatch.support.extras import install_command
from leakwatch.support.forks import register_at_fork
from leakwatch.support.messages import say
from leakwatch.trackers.client import TrackerRun, client_for
from leakwatch.trackers.notes import read_notes, write_notes
from leakwatch.trackers.sender import Latest, Sender
from leakwatch.transports import routes

# Reading a job's report holds the GIL, so a large job's is read less often.
READ_SHARE, READ_BURST_SECONDS = 0.005, 0.5


class Tracking:
    """One for each process, since a tracker's run may outlast many watches. It runs on the watch's
    thread, and leaves the disk to the publisher's."""

    current: ClassVar[Tracking | None] = None

    def __init__(self) -> None:
        self._senders: dict[str, Sender] = {}
        self._active: list[Sender] = []  # those that a running watch has asked for
        self._publisher: Publisher | None = None
        self._jobs_report: Report | None = None
        self._reading = Budget(READ_SHARE, READ_BURST_SECONDS)
        self._explained: set[str] = set()  # the trackers that were said to get nothing
        self._earlier_runs: set[tuple[str, Path]] = set()  # that have had their turn

    @classmethod
    def of_process(cls) -> Tracking:
        cls.current = cls.current or cls()
        return cls.current

    def join(self, member: Member, rank: int | None) -> None:
        if not self._active:
            self._publisher, self._jobs_report = member.publisher, None
        for tracker in member.settings.send_to:
            if tracker not in self._senders:
                self._senders = {**self._senders, tracker: Sender(tracker, self._keep_notes)}
                if not (rank or _is_installed(tracker)):
                    self._explained.add(tracker)
                    say(logging.WARNING, _missing(tracker))
            if (sender := self._senders[tracker]) not in self._active:
                self._active.append(sender)
                sender.begin_call()
            sender.client.add_loggers(member.loggers)

    def look(self, step: int | None) -> bool:
        """True if the program has opened or closed a run."""
        if has_changed := any([sender.look(step) for sender in self._active]):  # noqa: C419 - all look
            self._keep_notes()
        for sender in self._active if post_mortem.earlier_runs else ():
            for run in sender.open_runs[-1:]:
                self._pass_on_earlier_runs(sender, run)
        return has_changed

    def _pass_on_earlier_runs(self, sender: Sender, run: TrackerRun) -> None:
        """Only to the server that the program itself has chosen, whatever their folders say."""

        def send(folder: Path, moved_from: Path | None) -> None:
            for each in undelivered(folder, moved_from=moved_from):
                if each.note.address[:2] == run.address[:2]:
                    run.send_to_neighbour(each.note.address, each.diagnosis)
                    each.note_arrival()

        for folder, moved_from in list(post_mortem.earlier_runs):
            if (sender.tracker, folder) not in self._earlier_runs:
                self._earlier_runs.add((sender.tracker, folder))
                sender.submit(run, partial(send, folder, moved_from))

    def publish(
        self,
        own: Report,
        step: int | None,
        rank: int | None,
        members: Sequence[Member],
        leaving: Member | None,
        finished: Report,
    ) -> None:
        """`finished` is the report for a tracker that only `leaving` has asked for."""
        staying = {it for each in members if each is not leaving for it in each.settings.send_to}
        ending = [sender for sender in self._active if sender.tracker not in staying]
        self._read_jobs_report(rank, is_last=bool(ending))
        has_events = any(each.logs_headline_to_events for each in members)
        for sender in self._active:
            is_last = sender in ending
            report = self._widest(finished if is_last else own)
            figures = headline(report) | {"rss": headline(own)["rss"]}
            is_repeated = has_events and sender.client.reads_events()
            named = {} if is_repeated else {f"leakwatch/{key}": it for key, it in figures.items()}
            sender.offer(Latest(report, named), step, is_last)
        self._keep_notes()
        for sender in ending:
            self._active.remove(sender)
            sender.end_call()
            self._tell_if_no_run(sender, rank, self._widest(finished))

    def _read_jobs_report(self, rank: int | None, is_last: bool) -> None:
        """Rank 0 has the job's run. A script's programs, and other ranks, each have their own."""
        publisher = self._publisher
        if not publisher or not self._active or (publisher.is_part and rank != 0):
            return

        def read(_: Path) -> None:
            with contextlib.suppress(OSError, ValueError), self._reading.spending():
                if publisher.is_covered and (is_last or self._reading.is_open):
                    folder = publisher.whole_path
                    stored = read_report(folder)
                    last = post_mortem.as_it_stands(folder, stored) if is_last else stored
                    is_ours = any(it.identity == liveness.own_identity() for it in last.processes)
                    self._jobs_report = last if is_ours else None

        publisher.in_folder(read, key="job's report")
        if is_last:
            publisher.wait()

    def _widest(self, own: Report) -> Report:
        whole = self._jobs_report
        return own if whole is None or (own.out_of_memory and not whole.out_of_memory) else whole

    def _keep_notes(self) -> None:
        """The senders' threads call this too."""
        if self._publisher:
            self._publisher.in_folder(self._write_notes, key="trackers")

    def _write_notes(self, folder: Path) -> None:
        identity = liveness.own_identity()
        notes = tuple(note for each in self._senders.values() for note in each.notes(identity))
        stored = read_notes(folder)
        # Once our watch has ended, another run may have taken the folder.
        if notes != stored and (self._active or all(it.identity == identity for it in stored)):
            with contextlib.suppress(OSError):  # the report's own write will tell of that
                write_notes(folder, notes)
                # `leakwatch run` and `attach` outlive the program themselves.
                if self._publisher and not (startup.is_under_run() or routes.is_guest()):
                    send_if_killed(self._publisher.whole_path, self._senders)

    def _tell_if_no_run(self, sender: Sender, rank: int | None, last: Report) -> None:
        """Whoever speaks for the job says it, since any of its processes may have had the run."""
        publisher, tracker = self._publisher, sender.tracker
        if publisher and not sender.has_seen_a_run and tracker not in self._explained:
            self._explained.add(tracker)
            if not publisher.is_part or (rank == 0 and not startup.is_under_run()):
                tell = partial(tell_if_no_run, publisher.whole_path, last, [tracker])
                publisher.in_folder(lambda _: tell())

    def end(self) -> None:
        """On the program's thread, as it exits."""
        Tracking.current = None
        for sender in self._senders.values():
            sender.flush()
        for sender in self._senders.values():
            sender.release()
        self._keep_notes()
        if self._publisher:
            self._publisher.wait()


def before_watch(trackers: Sequence[str]) -> None:
    """On the program's thread."""
    for tracker in trackers:
        client_for(tracker).before_watch()


def _is_installed(package: str) -> bool:
    """A mere folder of that name, such as the one for W&B's logs, has no origin."""
    with contextlib.suppress(ValueError):  # a module that was made by hand
        return bool((spec := importlib.util.find_spec(package)) and spec.origin)
    return True


def _missing(tracker: str) -> str:
    return (
        f"leakwatch: nothing can be sent to {TRACKER_TITLES[tracker]}, since {tracker} is not "
        f"installed. {install_command(tracker)}"
    )


def _before_fork() -> None:
    for sender in Tracking.current._senders.values() if Tracking.current else ():
        sender.before_fork()


def _after_fork() -> None:
    for sender in Tracking.current._senders.values() if Tracking.current else ():
        sender.after_fork()


def _forget_in_child() -> None:
    if inherited := Tracking.current:
        for sender in inherited._senders.values():
            sender.remove_hooks()
        Tracking.current = None


register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_forget_in_child)
