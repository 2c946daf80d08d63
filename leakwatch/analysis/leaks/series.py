"""The history of one figure in bounded memory: older stretches keep only their lowest points."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median

from leakwatch.model.readings import Moment

# The length of "recently": a few readings of a calm process, in which a leak of 1 MiB/s shows.
RECENT_SECONDS = 11.0
# Old points are merged until about this many are left for each doubling of age.
POINTS_PER_OCTAVE = 24
# A sawtooth is forgotten once it has not repeated for this many of its periods.
SAWTOOTH_MEMORY_PERIODS = 20
# A sawtooth's rise stays within this share of its height from a straight line, unlike a spike or a
# plateau. A new rise counts as the same sawtooth if it lasts this share of the last period.
SAWTOOTH_TOLERANCE, LEAST_PERIOD_SHARE = 0.3, 0.8
# A window must span this many sawtooth periods, so that part of it lies before the last drop.
PERIODS_PER_WINDOW = 1.6
# Readings at random points of a sawtooth miss its floor by an exponentially distributed amount,
# which exceeds this many times its mean about once in twenty.
MOST_MISSES = 3


def floor_of(values: Sequence[float]) -> list[float]:
    """At each point, the lowest value from there on."""
    return list(accumulate(reversed(values), min))[::-1]


def troughs(times: Sequence[float], values: Sequence[float], parts: int) -> list[float]:
    """The lowest value in each of `parts` equal stretches of time. Empty stretches are skipped."""
    width = (times[-1] - times[0]) / parts
    cuts = [*(bisect_left(times, times[0] + width * part) for part in range(parts)), len(times)]
    return [min(values[first:last]) for first, last in pairwise(cuts) if first < last]


def _value_at(times: Sequence[float], values: Sequence[float], seconds: float) -> float:
    after = bisect_right(times, seconds)
    if after in (0, len(times)):
        return values[after and -1]
    share = (seconds - times[after - 1]) / (times[after] - times[after - 1])
    return values[after - 1] + share * (values[after] - values[after - 1])


class Series:
    def __init__(self, least_drop: float) -> None:
        self.moments: list[Moment] = []
        self.times: list[float] = []
        self.values: list[float] = []
        self._least_drop = least_drop
        self._peak = -math.inf
        self._sawtooth = (0.0, 0.0)  # its period, and when it last dropped
        self._thin_at = 4 * POINTS_PER_OCTAVE

    def add(self, moment: Moment, value: float) -> None:
        if value < self._peak - self._least_drop:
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
    def sawtooth_period_seconds(self) -> float:
        """The length of the longest gradual rise that was given back. In a shorter window it looks
        like a leak."""
        length, ended = self._sawtooth
        return (
            length if length and self.times[-1] - ended < SAWTOOTH_MEMORY_PERIODS * length else 0.0
        )

    @property
    def shortest_window(self) -> float:
        return PERIODS_PER_WINDOW * self.sawtooth_period_seconds

    def forget_sawtooth(self) -> None:
        """From now on, a drop counts as a sawtooth only if its rise also came after this call."""
        self._sawtooth, self._peak = (0.0, 0.0), -math.inf

    def index_at(self, seconds_ago: float) -> int:
        """The index of the last reading that is at least this old, or else 0."""
        return max(bisect_right(self.times, self.times[-1] - seconds_ago) - 1, 0)

    def gain_per_second(self, seconds: float) -> float:
        """How fast the floor rose between the first and the last quarter of the most recent `seconds`."""
        first, early, late = (self.index_at(seconds * part) for part in (1, 0.75, 0.25))
        gain = min(self.values[late:]) - min(self.values[first : early + 1])
        return gain / (0.75 * seconds) if gain > 0 and seconds else 0.0

    def noise_per_second(self, seconds: float) -> float:
        """How far `gain_per_second` can be off, as the readings may have missed the troughs."""
        first, slope = self.index_at(seconds), self.gain_per_second(seconds)
        level = [
            v - slope * t for t, v in zip(self.times[first:], self.values[first:], strict=True)
        ]
        quarters = (level[len(level) * at // 4 : len(level) * (at + 1) // 4] for at in range(4))
        gaps = [(low[1] - low[0]) for each in quarters if len(low := sorted(each)) > 1]
        return MOST_MISSES * median(gaps) / (0.75 * seconds) if gaps else 0.0

    def _note_drop(self, now: float, value: float) -> None:
        """Records a sawtooth period if the memory that was just given back had risen roughly evenly."""
        height = self._peak - value
        start = len(self.values) - 1
        while start and self.values[start] > value + height / 10:
            start -= 1
        began = self.times[start]
        times, floor = self.times[start:], floor_of(self.values[start:])
        gradual = all(
            abs((_value_at(times, floor, began + part * (now - began)) - value) / height - part)
            < SAWTOOTH_TOLERANCE
            for part in (1 / 3, 1 / 2, 2 / 3)
        )
        if gradual and now - began >= LEAST_PERIOD_SHARE * self.sawtooth_period_seconds:
            self._sawtooth = (now - began, now)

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
