"""When the tracer runs: soon after anything grows, and ever more rarely for nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass

# A trace lasts at least this long: one shortest window, with time to judge it.
LEAST_SECONDS = 11.0
# After a jump the trace waits this long for the next stair,
STAIR_SECONDS = 6.0
# and jumps alone keep it going no longer than this.
HINTED_SECONDS = 40.0
# A trace of steady growth is given this long, or twice the time that the growth took to show.
STEADY_SECONDS = 90.0
# The rest after a trace, which grows by this factor each time, up to the longest.
FIRST_REST_SECONDS = 4.0
REST_FACTOR = 4.0
LONGEST_REST_SECONDS = 3600.0
# Findings are traced afresh at this age, and then ever more rarely, for what may hide behind them.
FIRST_REVIEW_SECONDS = 240.0


@dataclass(frozen=True)
class Signs:
    jumped: bool = False  # a floor has just reached a new height
    steady_seconds: float = 0.0  # the window of steady growth that no finding covers
    pending: bool = False  # the trace in progress is about to tell something
    has_findings: bool = False


class Escalation:
    def __init__(self, trace_at_once: bool) -> None:
        self._began: float | None = None
        self._at_once = trace_at_once
        self._ended = self._jumped = -math.inf
        self._rests = {"jump": 0.0, "steady": 0.0, "review": FIRST_REVIEW_SECONDS / REST_FACTOR}
        self._reasons: set[str] = set()

    def wants_trace(self, now: float, signs: Signs) -> bool:
        if signs.jumped:
            self._jumped = now
        if self._began is None:
            self._begin(now, signs)
        elif not self._goes_on(now, now - self._began, signs):
            self._began, self._ended = None, now
            for reason in self._reasons | ({"steady"} if signs.steady_seconds else set()):
                longer = max(FIRST_REST_SECONDS, self._rests[reason] * REST_FACTOR)
                self._rests[reason] = min(longer, LONGEST_REST_SECONDS)
        return self._began is not None

    def _begin(self, now: float, signs: Signs) -> None:
        due = {
            "jump": signs.jumped or self._at_once,
            "steady": signs.steady_seconds > 0,
            "review": signs.has_findings,
        }
        rested = now - self._ended
        self._reasons = {
            reason
            for reason, wanted in due.items()
            if wanted and rested >= self._rests[reason] * (REST_FACTOR if reason == "review" else 1)
        }
        if self._reasons:
            self._began, self._at_once = now, False

    def _goes_on(self, now: float, age: float, signs: Signs) -> bool:
        if signs.steady_seconds or signs.pending:
            return age < max(STEADY_SECONDS, 2 * signs.steady_seconds)
        return age < LEAST_SECONDS or (now - self._jumped < STAIR_SECONDS and age < HINTED_SECONDS)
