"""Detects leaks in the host's or one device's memory, with a judge, a schedule and an explainer."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from leakwatch.analysis.leaks.judge import Judge, TraceRequest
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.process.explain import Explainer
from leakwatch.process.states import State, TraceSchedule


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
        if now < self._next_review:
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
        """Makes a running explanation answer now, with the evidence that it has."""
        self.explainer.hurry = True
        while self._explaining and not self.explainer.has_answered:
            self._explain()
        self.explainer.hurry = False

    def end_trace(self) -> None:
        self._explaining = self.judge.history.trace = None

    def _explain(self) -> None:
        explaining, self._explaining = self._explaining, None
        if explaining and next(explaining, explaining) is None:  # it yielded, so it is not finished
            self._explaining = explaining
