"""One of the program's runs, and what it has yet to get. One thread offers, and another sends."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from leakwatch.outputs.tensorboard.writer import GAP_SHARE, LONGEST_GAP_SECONDS
from leakwatch.report import Report
from leakwatch.support.clock import monotonic, timestamp
from leakwatch.trackers.client import Point, TrackerRun
from leakwatch.trackers.wording import diagnosis_of, news_in, trouble_in

# A diagnosis with no news is sent again this often, since its rates and forecast change.
REFRESH_SECONDS = 600.0
MOST_UNSENT_ALERTS = 10


class Feed:
    def __init__(self, run: TrackerRun, first_step: int) -> None:
        self.run = run
        self.is_open = True
        self.gets_last_word = True  # it is open, or no other has been since it was closed
        self.wanted: Report | None = None
        self._sent: Report | None = None
        self.told = ""  # the trouble in the last diagnosis that arrived
        self._points_offered = self._points_sent = 0
        self.alerts: deque[tuple[str, str]] = deque(maxlen=MOST_UNSENT_ALERTS)
        self._first_step, self._axis = first_step, -1
        self._opened_at = self._next_point_at = self._refresh_at = monotonic()

    @property
    def is_behind(self) -> bool:
        has_points = self._points_offered != self._points_sent
        return has_points or bool(self.alerts) or self.wanted is not self._sent

    def offer_point(self, figures: Mapping[str, float], step: int | None, is_last: bool) -> None:
        """Until steps are counted, the points are numbered. The axis never goes back."""
        now = monotonic()
        if figures and (is_last or now >= self._next_point_at):
            gap = min((now - self._opened_at) * GAP_SHARE, LONGEST_GAP_SECONDS)
            self._next_point_at = now + gap
            wanted = step - self._first_step if step else self._axis + 1
            self._axis = max(self._axis, wanted, 0)
            self.run.add_point(Point(self._axis, timestamp(), figures))
            self._points_offered += 1

    def offer_report(self, report: Report, is_last: bool) -> None:
        is_news = self.wanted is None or news_in(report) != news_in(self.wanted)
        if is_last or is_news or monotonic() >= self._refresh_at:
            self.wanted, self._refresh_at = report, monotonic() + REFRESH_SECONDS

    def send(self, is_last: bool) -> None:
        """What fails stays for the next round. The exit may cut this short, so the curves come last."""
        try:
            while self.alerts:
                self.run.send_alert(*self.alerts[0])
                self.alerts.popleft()
            if (report := self.wanted) and report is not self._sent:
                if self.run.send_diagnosis(diagnosis_of(report)):
                    self.told = trouble_in(report)
                self._sent = report
        finally:  # an artifact may be refused for good, which says nothing of the metrics
            if (offered := self._points_offered) != self._points_sent:
                self.run.send_points(is_last or not self.is_open)
                self._points_sent = offered
