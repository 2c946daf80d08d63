"""The judging of one kind of memory, the host's or a device's: its judge, its state and its explainer."""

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
        """Takes an explanation one stage further, and moves to the state that is called for."""
        self._explain()
        self.schedule.advance(now, self.judge.need or need, self._explaining is not None)

    def finish(self) -> None:
        """An explanation under way answers with what there is."""
        self.explainer.hurry = True
        while self._explaining and not self.explainer.has_answered:
            self._explain()
        self.explainer.hurry = False

    def end_trace(self) -> None:
        self._explaining = self.judge.history.trace = None

    def _explain(self) -> None:
        explaining, self._explaining = self._explaining, None
        if explaining and next(explaining, explaining) is None:  # it has yielded, and is not over
            self._explaining = explaining
