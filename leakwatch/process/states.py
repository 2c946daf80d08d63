"""What the watch on one process is doing, and when that changes. It has no clock of its own.

    CALM --a request--> TRACING --a suspect--> EXPLAINING --an answer--> TRACING --no request--> CALM

Growth that cannot be traced goes from CALM to EXPLAINING, and back.
"""

from __future__ import annotations

import math
from enum import Enum

from leakwatch.analysis.leaks.judge import TraceRequest

# Seconds between readings: FAST during a new trace or an explanation, CALM once a calm run is past
# its start, and STEADY otherwise.
FAST_SECONDS, STEADY_SECONDS, CALM_SECONDS = 0.35, 1.0, 2.5
YOUNG_SECONDS = 30.0
# A trace continues this long after the last request, since growth near the noise comes and goes.
LINGER_SECONDS = 6.0
# The pause between two traces for the same reason. It grows by this factor each time, up to the
# longest, so that a healthy but noisy run ends up traced for under 1% of its time.
FIRST_COOLDOWN_SECONDS = {"growth": 4.0, "doubt": 120.0}
COOLDOWN_FACTOR, LONGEST_COOLDOWN_SECONDS = 4.0, 3600.0


def first_readings_seconds(age: float) -> float:
    """The gap between readings just after the first step. A test job may be over in a second or two."""
    return max(age, FAST_SECONDS) / 8


class State(Enum):
    CALM = "reads the vitals"
    TRACING = "samples live bytes by line too"
    EXPLAINING = "has copied the heap, and waits to see what grows"


class TraceSchedule:
    def __init__(self) -> None:
        self.state = State.CALM
        self.trace_began: float | None = None
        self._need: TraceRequest | None = None  # the most serious request during this trace
        self._needed_at = 0.0
        self._cooldowns: dict[str, tuple[float, float]] = {}  # by reason: end, and length

    def advance(self, now: float, need: TraceRequest | None, is_explaining: bool) -> None:
        if need and now >= self._cooldowns.get(need.reason, (-math.inf, 0))[0]:
            self._accept(now, need)
        if not is_explaining and self._is_trace_over(now):
            self._start_cooldown(now)
        if is_explaining:
            self.state = State.EXPLAINING
        else:
            self.state = State.CALM if self.trace_began is None else State.TRACING

    def reading_seconds(self, now: float) -> float:
        if self.state is State.CALM:
            return STEADY_SECONDS if now < YOUNG_SECONDS else CALM_SECONDS
        is_young = self.state is State.EXPLAINING or now - (self.trace_began or 0) < YOUNG_SECONDS
        return FAST_SECONDS if is_young else STEADY_SECONDS

    def review_seconds(self, now: float) -> float:
        """Judging costs more than reading, so it is done after about every other reading."""
        return 1.5 * self.reading_seconds(now)

    def _accept(self, now: float, need: TraceRequest) -> None:
        if self.trace_began is None:
            self.trace_began = now
        if need.reason == "growth" or now < self.trace_began + need.seconds:
            self._needed_at = now
        if self._need is None or (need.reason == "growth" and self._need.reason != "growth"):
            self._need = need._replace(seconds=now - self.trace_began + need.seconds)

    def _is_trace_over(self, now: float) -> bool:
        if self._need is None or self.trace_began is None:
            return False
        # Slower growth can drop below the noise for longer, so its trace lingers longer.
        linger = max(LINGER_SECONDS, self._need.seconds / 10)
        return now - self._needed_at > linger or now - self.trace_began > self._need.seconds

    def _start_cooldown(self, now: float) -> None:
        assert self._need is not None
        for reason in {"doubt", self._need.reason}:
            last = self._cooldowns.get(
                reason, (0, FIRST_COOLDOWN_SECONDS[reason] / COOLDOWN_FACTOR)
            )[1]
            cooldown = min(last * COOLDOWN_FACTOR, LONGEST_COOLDOWN_SECONDS)
            self._cooldowns[reason] = now + cooldown, cooldown
        self.trace_began = self._need = None
