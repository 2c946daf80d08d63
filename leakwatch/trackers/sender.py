"""Follows the program's runs in one tracker, and sends to them from a thread of its own."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from leakwatch.libraries.trackers import TRACKER_TITLES
from leakwatch.outputs.phrases import plain
from leakwatch.report import Report
from leakwatch.support.background import BackgroundThread, get_ident, sleep
from leakwatch.support.clock import monotonic, real_seconds
from leakwatch.support.masking.errors import reason_of
from leakwatch.support.messages import say
from leakwatch.trackers.client import TrackerRun, client_for
from leakwatch.trackers.feed import Feed
from leakwatch.trackers.notes import Note
from leakwatch.trackers.waiting import make_request
from leakwatch.trackers.wording import Alerts, trouble_in

# The pause between two rounds of requests. It doubles after each round that fails.
PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5.0, 120.0
# A watched call's end waits this long at most, and only for a tracker that was as quick the last time.
# A fork waits as long for a database. The exit and the end of a W&B run wait as they would for a disk.
BRIEF_WAIT_SECONDS = 1.0
# So many runs are followed, with the closed ones that have something unsent. The oldest are dropped.
MOST_RUNS = 16
_FORK_LOOK_SECONDS = 0.002


class Latest(NamedTuple):
    report: Report
    figures: Mapping[str, float]  # empty if the framework's own logger takes them to this tracker


class Sender:
    """The watch's thread calls it, and nothing here blocks that thread, except the waits."""

    def __init__(self, tracker: str, on_delivery: Callable[[], None]) -> None:
        self.tracker, self.client = tracker, client_for(tracker)
        self.has_seen_a_run = False
        self._on_delivery = on_delivery
        self._feeds: dict[str, Feed] = {}  # replaced as a whole, since two threads read it
        self._latest: Latest | None = None
        self._alerts = Alerts()
        self._pause_seconds, self._next_round_at = PAUSE_SECONDS, 0.0
        self._next_flush_at = 0.0
        self._is_quick = True
        self._is_answering = True
        self._has_warned = self._is_released = False
        self._delays_forks = False
        self._forking: set[int] = set()  # the threads that are about to
        self._thread = BackgroundThread(self._when_idle)

    @property
    def open_runs(self) -> list[TrackerRun]:
        return [feed.run for feed in self._feeds.values() if feed.is_open]

    def notes(self, identity: str) -> list[Note]:
        return [
            Note(feed.run.address, identity, feed.told, self._is_answering)
            for feed in self._feeds.values()
            if feed.gets_last_word
        ]

    def begin_call(self) -> None:
        """A run that was closed before this call has nothing to do with how it ends."""
        still_open = self.client.open_runs()
        for run_id, feed in self._feeds.items():
            if run_id not in still_open:
                self._close(feed)
                feed.gets_last_word = False
        self._latest = None
        self._thread.submit(lambda: None)  # it stays, or the count of threads would go up and down

    def look(self, step: int | None) -> bool:
        """True if a run has been opened or closed since the last look."""
        found = dict(list(self.client.open_runs().items())[-MOST_RUNS:])
        if found.keys() == {run_id for run_id, feed in self._feeds.items() if feed.is_open}:
            return False
        feeds = self._feeds.copy()
        for run_id, feed in feeds.items():
            if run_id not in found:
                feed.gets_last_word = feed.is_open and not found
                if feed.is_open and self._latest:
                    feed.offer_report(self._latest.report, is_last=True)
                self._close(feed)
        for run_id in found:
            if run_id not in feeds:
                run = self.client.join(
                    found[run_id], partial(self._before_finish, run_id), self.submit
                )
                # A search's trials each count from 0, while the watch counts on.
                feeds[run_id] = Feed(run, (step or 0) if self.has_seen_a_run else 0)
            feeds[run_id].is_open = feeds[run_id].gets_last_word = True
        kept = [(key, it) for key, it in feeds.items() if it.gets_last_word or it.is_behind]
        self._feeds = dict(sorted(kept, key=lambda it: it[1].is_open)[-MOST_RUNS:])
        self.has_seen_a_run = True
        if self._latest:
            self.offer(self._latest, step, is_last=False)
        return True

    @staticmethod
    def _close(feed: Feed) -> None:
        feed.is_open = False
        feed.run.release()

    def offer(self, latest: Latest, step: int | None, is_last: bool) -> None:
        self._latest, feeds = latest, self._feeds.values()
        for feed in feeds:
            if feed.is_open:
                feed.offer_point(latest.figures, step, is_last)
            if feed.is_open or (is_last and feed.gets_last_word):
                feed.offer_report(latest.report, is_last)
        for newest in [feed for feed in feeds if feed.is_open][-1:]:
            newest.alerts.extend(self._alerts.new_in(latest.report))
        if any(feed.is_behind for feed in feeds):
            self._thread.submit(lambda: None, key="wake")

    def end_call(self) -> None:
        """A program may make many short calls, so only news of trouble skips the pause each time."""
        feeds = self._feeds.values()
        has_trouble = any(it.wanted and trouble_in(it.wanted) != it.told for it in feeds)
        if self._is_quick and (has_trouble or monotonic() >= self._next_flush_at):
            self._next_flush_at = monotonic() + PAUSE_SECONDS
            self.flush()
            self._thread.wait(BRIEF_WAIT_SECONDS)

    def flush(self) -> None:
        self._thread.submit(partial(self._send_all, is_last=True), key="flush")

    def release(self) -> None:
        """On the program's thread, after a `flush`."""
        self._thread.wait()
        if not self._is_answering:
            self._warn("(no answer came in time)")
        self._is_released = True
        self.remove_hooks()
        self._thread.sleeper.wake()

    def remove_hooks(self) -> None:
        self.client.release()
        for feed in self._feeds.values():
            feed.run.release()

    def submit(self, run: TrackerRun, job: Callable[[], object]) -> None:
        """For other work with that run or its server."""
        self._thread.submit(partial(self._attempt, run, job))

    def _before_finish(self, run_id: str) -> None:
        """On the program's thread."""
        if (feed := self._feeds.get(run_id)) and (latest := self._latest):
            feed.wanted = latest.report
            self.flush()
            self._thread.wait()

    def before_fork(self) -> None:
        """On the program's thread. SQLite keeps its locks' state in memory, so a child that is forked
        during our transaction would find the database locked for ever."""
        self._forking.add(get_ident())
        for _ in range(int(BRIEF_WAIT_SECONDS / _FORK_LOOK_SECONDS)):
            if not self._delays_forks:
                return
            time.sleep(_FORK_LOOK_SECONDS)
        self._delays_forks = False  # it is stuck, and the next forks need not wait for it too

    def after_fork(self) -> None:
        self._forking.discard(get_ident())

    def _when_idle(self) -> float | None:
        if self._is_released:
            return None
        if not any(feed.is_behind for feed in self._feeds.values()):
            return LONGEST_PAUSE_SECONDS
        if monotonic() >= self._next_round_at:
            self._send_all(is_last=False)
        return max(self._next_round_at - monotonic(), 0.0)

    def _send_all(self, is_last: bool) -> None:
        """The newest run comes first, since the exit may not wait for the others."""
        behind = [feed for feed in reversed(self._feeds.values()) if feed.is_behind]
        if not behind:
            return
        began, self._is_answering = monotonic(), False
        arrived = [self._attempt(feed.run, partial(feed.send, is_last)) for feed in behind]
        self._is_answering = all(arrived)
        self._is_quick = all(arrived) and real_seconds(monotonic() - began) < BRIEF_WAIT_SECONDS
        longer = min(2 * self._pause_seconds, LONGEST_PAUSE_SECONDS)
        self._pause_seconds = PAUSE_SECONDS if any(arrived) else longer
        self._next_round_at = monotonic() + self._pause_seconds
        self._on_delivery()

    def _attempt(self, run: TrackerRun, job: Callable[[], object]) -> bool:
        self._delays_forks = run.has_local_locks
        while self._delays_forks and self._forking:
            self._delays_forks = False
            sleep(_FORK_LOOK_SECONDS)
            self._delays_forks = True
        try:
            make_request(job)
        except Exception as error:  # noqa: BLE001 - a tracker's failure is no fault of ours
            self._warn(f"({reason_of(error)})")
            return False
        finally:
            self._delays_forks = False
        return True

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned, title = True, TRACKER_TITLES[self.tracker]
            say(
                logging.WARNING,
                plain(f"leakwatch: cannot send to {title} {why}. The report is not affected."),
            )
