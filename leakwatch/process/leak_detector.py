"""Detects leaks in the host's or one device's memory, with a judge, a schedule and an explainer."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from leakwatch.analysis.leaks.judge import Judge, TraceRequest
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.process.explain import Explainer
from leakwatch.process.states import State, TraceSchedule

# At first each reading is judged, since a short run needs its trace at once.
FIRST_REVIEWS_SECONDS = 3.0


class LeakDetector:
    def __init__(self, judge: Judge, explainer: Explainer) -> None:
        self.judge, self.explainer, self.schedule = judge, explainer, TraceSchedule()
        self._explaining: Iterator[None] | None = None
        self._next_review = 0.0

    @property
    def is_explaining(self) -> bool:
        return self.schedule.state is State.EXPLAINING

    @property
    def wants_trace(self) -> bool:
        return self.schedule.trace_began is not None

    def review(self, now: float, is_ready: Callable[[Suspect], bool] = bool) -> None:
        is_young = self.judge.history.seconds < FIRST_REVIEWS_SECONDS
        if now < self._next_review and not is_young:
            return
        self._next_review = now + self.schedule.review_seconds(now)
        suspects = list(filter(is_ready, self.judge.review()))
        if suspects and not (self._explaining and not self.explainer.has_answered):
            self._explaining = self.explainer.explain(suspects)

    def advance(self, now: float, need: TraceRequest | None = None) -> None:
        """Takes a running explanation one stage further, and updates the state."""
        self._explain()
        self.schedule.advance(now, self.judge.need or need, self._explaining is not None)

    def finish(self) -> None:
        """Makes a running explanation answer now, and has a short run judged on what is known."""
        self.explainer.hurry = True
        self._finish_explaining()
        if early := [each for each in self.judge.review() if each.is_early]:
            self._explaining, self.explainer.has_answered = self.explainer.explain(early), False
            self._finish_explaining()
        self.explainer.hurry = False
        self.judge.close()

    def _finish_explaining(self) -> None:
        while self._explaining and not self.explainer.has_answered:
            self._explain()

    def end_trace(self) -> None:
        self._explaining = self.judge.history.trace = None

    def _explain(self) -> None:
        explaining, self._explaining = self._explaining, None
        if explaining and next(explaining, explaining) is None:  # it yielded, so it is not finished
            self._explaining = explaining
