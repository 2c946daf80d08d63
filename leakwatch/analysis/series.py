"""The history of one figure, in bounded memory: the older a stretch, the fewer of its troughs."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from leakwatch.readings import Moment

# Old points are merged until about this many are left for each doubling of age.
POINTS_PER_OCTAVE = 24
# A tooth that has not come back after this many of its own lengths is forgotten.
TOOTH_MEMORY = 20


def floor_of(values: Sequence[float]) -> list[float]:
    """At each point, the level that has never been given back since."""
    return list(accumulate(reversed(values), min))[::-1]


def value_at(times: Sequence[float], values: Sequence[float], seconds: float) -> float:
    after = bisect_right(times, seconds)
    if after in (0, len(times)):
        return values[after and -1]
    share = (seconds - times[after - 1]) / (times[after] - times[after - 1])
    return values[after - 1] + share * (values[after] - values[after - 1])


class Series:
    def __init__(self, least_tooth: float) -> None:
        self.moments: list[Moment] = []
        self.times: list[float] = []
        self.values: list[float] = []
        self._least_tooth = least_tooth
        self._peak = -math.inf
        self._tooth = (0.0, 0.0)  # its length, and when it ended
        self._thin_at = 4 * POINTS_PER_OCTAVE

    def add(self, moment: Moment, value: float) -> None:
        if value < self._peak - self._least_tooth:
            self._note_drop(moment.seconds, value)
            self._peak = value
        self._peak = max(self._peak, value)
        self.moments.append(moment)
        self.times.append(moment.seconds)
        self.values.append(value)
        if len(self.times) >= self._thin_at:
            self._thin()

    @property
    def span_seconds(self) -> float:
        return self.times[-1] - self.times[0] if self.times else 0.0

    @property
    def tooth_seconds(self) -> float:
        """The longest gradual rise that was given back. Any shorter window can be fooled."""
        length, ended = self._tooth
        return length if length and self.times[-1] - ended < TOOTH_MEMORY * length else 0.0

    def lowest(self, start: float, end: float = math.inf) -> float:
        return min(self._between(start, end))

    def highest(self, start: float, end: float) -> float:
        return max(self._between(start, end))

    def _between(self, start: float, end: float) -> list[float]:
        """The values between two times or, if there is none, the nearest one before them."""
        first, last = bisect_left(self.times, start), bisect_right(self.times, end)
        return self.values[first:last] or [self.values[max(last - 1, 0)]]

    def _note_drop(self, now: float, value: float) -> None:
        height = self._peak - value
        start = len(self.values) - 1
        while start and self.values[start] > value + height / 10:
            start -= 1
        began = self.times[start]
        times, floor = self.times[start:], floor_of(self.values[start:])
        gradual = all(
            abs((value_at(times, floor, began + part * (now - began)) - value) / height - part)
            < 0.3
            for part in (0.35, 0.5, 0.65)
        )
        if gradual and now - began >= 0.8 * self.tooth_seconds:
            self._tooth = (now - began, now)

    def _thin(self) -> None:
        now = self.times[-1]
        kept: dict[tuple[int, float], int] = {}
        for index, seconds in enumerate(self.times):
            octave = math.frexp(max(now - seconds, 1e-6) / POINTS_PER_OCTAVE)[1] - 1
            cell = (octave, seconds // 2.0**octave)
            if cell not in kept or self.values[index] < self.values[kept[cell]]:
                kept[cell] = index
        indexes = sorted(kept.values())
        self.moments = [self.moments[index] for index in indexes]
        self.times = [self.times[index] for index in indexes]
        self.values = [self.values[index] for index in indexes]
        self._thin_at = len(indexes) + 2 * POINTS_PER_OCTAVE
