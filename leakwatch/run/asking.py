"""Asks a run, from another process, what takes its memory."""

from __future__ import annotations

import time
from pathlib import Path

from leakwatch.analysis.usage.answers import PATIENCE_SECONDS, unanswered
from leakwatch.outputs.report_file import read_report
from leakwatch.report import Report
from leakwatch.run.folder import is_held
from leakwatch.run.post_mortem import as_it_stands
from leakwatch.run.subfolders import ALL_RANKS, siblings_in
from leakwatch.support.clock import monotonic, real_seconds
from leakwatch.transports.requests import next_request, read_request, write_request

# A view that stays open lets this many times a look's pause go by before it asks again, which
# keeps the pauses below 1% of the time. It never asks more often than this.
REST_FACTOR, LEAST_REST_SECONDS = 125, 2.0
LOOK_SECONDS = 0.1


class Asker:
    def __init__(self, folder: Path) -> None:
        self._folder, self._request, self._asked_at = folder, 0, 0.0
        self._answers: object = None
        self._answered_at = 0.0

    def read(self) -> Report:
        return as_it_stands(self._folder, read_report(self._folder))

    def ask(self, request: int = 0) -> None:
        """Raises OSError unless this user may write to the run's folder."""
        home = self._folder.parent if self._folder.name == ALL_RANKS else self._folder
        request = request or next_request(max(self._request, read_request(home)))
        for folder in (home, *filter(is_held, siblings_in(home))):
            write_request(folder, request)
        self._request, self._asked_at = request, monotonic()

    def wait_for_answers(self) -> Report:
        """Gives up on a process that is slow to answer, as one is whose program keeps the GIL."""
        while True:
            report = self.read()
            is_late = monotonic() - self._asked_at > PATIENCE_SECONDS
            if report.state != "running" or is_late or not unanswered(report, self._request):
                return report
            time.sleep(real_seconds(LOOK_SECONDS))

    def read_and_renew(self) -> Report:
        """For a view that stays open. An answer to another view counts as one to this."""
        report, now = self.read(), monotonic()
        if (answers := [(it.pid, it.time) for it in report.usage]) != self._answers:
            self._answers, self._answered_at = answers, now
        pause = max((each.paused_seconds for each in report.usage), default=0)
        is_rested = now - self._answered_at >= max(REST_FACTOR * pause, LEAST_REST_SECONDS)
        is_waiting = unanswered(report, self._request) and now - self._asked_at < PATIENCE_SECONDS
        is_new = now - self._asked_at >= LEAST_REST_SECONDS
        if report.state == "running" and is_rested and is_new and not is_waiting:
            self.ask()
        return report
