"""Whether a floor rises steadily, as a slope or as stairs, and how fast."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import median

from leakwatch.analysis.series import Series, floor_of, value_at
from leakwatch.readings import Moment

# The shortest window judged. It leaves half of twenty seconds for finding the holder.
LEAST_WINDOW_SECONDS = 9.0
# Windows are this close so that one of them fits any three stairs.
WINDOW_RATIO = 1.2
BINS = 12
# A bin this many times the third largest is a one-off: warm-up, or the tooth now rising.
OUTLIER_RATIO = 2.6
# Each third of the window must hold this much of the rise. Four stairs give 0.25.
LEAST_SHARE = 0.18
# The longest pause, as a share of the rise's length. Three stairs give 0.5 and two jumps 1.
LONGEST_PAUSE = 0.66
# Readings that fall at random on a saw-tooth miss its floor by an exponential amount. They miss
# it by this many times the mean about once in a million.
LEAST_SPACINGS = 14
# A window must be this many teeth long, so that part of it lies before the last drop.
TEETH_PER_WINDOW = 1.6


@dataclass(frozen=True)
class Rise:
    start: Moment
    end: Moment
    start_level: float
    amount: float
    per_second: float
    per_step: float | None
    pause_seconds: float  # the longest wait for the next stair
    distinct_steps: int  # at how many different steps it rose
    clean: bool  # the readings hug the floor, so that noise cannot have made it

    @property
    def seconds(self) -> float:
        return self.end.seconds - self.start.seconds

    def part(self, share: float) -> Rise:
        return replace(
            self,
            amount=self.amount * share,
            per_second=self.per_second * share,
            per_step=self.per_step and self.per_step * share,
        )


def windows(shortest: float, longest: float) -> Iterator[float]:
    """Window lengths, the shortest first."""
    length = shortest
    while length < longest:
        yield length
        length *= WINDOW_RATIO
    if shortest <= longest:
        yield longest


def shortest_window(series: Series) -> float:
    return max(LEAST_WINDOW_SECONDS, TEETH_PER_WINDOW * series.tooth_seconds)


def find_rise(
    series: Series,
    least: Callable[[float], float],
    shortest: float = 0.0,
    longest: float | None = None,
) -> Rise | None:
    """The steady rise of at least `least(seconds)` over the shortest window that has one."""
    span = min(series.span_seconds, longest or series.span_seconds)
    shortest = max(shortest, shortest_window(series))
    if span < shortest or series.values[-1] - min(series.values) < least(shortest):
        return None
    times, floor = series.times, floor_of(series.values)
    for length in windows(shortest, span):
        start, needed = times[-1] - length, least(length)
        middle = [value_at(times, floor, start + length * third / 3) for third in (1, 2)]
        if middle[1] - middle[0] < LEAST_SHARE * needed:
            continue
        first = max(bisect_right(times, start) - 1, 0)
        rise = rise_of(series.moments[first:], series.values[first:])
        if rise and rise.amount >= needed:
            return rise
    return None


def rise_of(moments: Sequence[Moment], values: Sequence[float], stairs: int = 3) -> Rise | None:
    """The rise of the floor over these points, if it comes in at least `stairs` (2 or 3) parts."""
    if len(moments) < 5:
        return None
    times, floor = [moment.seconds for moment in moments], floor_of(values)
    width = (times[-1] - times[0]) / BINS
    edges = [value_at(times, floor, times[0] + width * edge) for edge in range(BINS + 1)]
    bins = [high - low for low, high in pairwise(edges)]
    limit, typical = OUTLIER_RATIO * sorted(bins)[-stairs], median(bins)
    kept = [gain if gain <= limit else typical for gain in bins]
    if sum(gain > 0 for gain in bins) > BINS * 2 / 3:  # a slope: its end may be on a tooth
        kept[-1] = min(kept[-1], max(kept[:-1]))
    amount, part = sum(kept), BINS // stairs
    if amount <= 0 or any(
        sum(kept[first : first + part]) < LEAST_SHARE * amount for first in range(0, BINS, part)
    ):
        return None

    levels = _without_outliers(times, floor, edges, kept)
    # From just after the first rise to just after the last: exact for slopes and stairs alike.
    first, last = (bisect_left(levels, share * amount) for share in (0.05, 0.95))
    seconds = times[last] - times[first]
    marks = [bisect_left(levels, amount * tenth / 10) for tenth in range(1, 10)]
    pause = max(times[b] - times[a] for a, b in pairwise([first, *marks, last]))
    if seconds < 2 * width or (stairs > 2 and pause > LONGEST_PAUSE * seconds):
        return None
    gained, steps = levels[last] - levels[first], moments[last].step - moments[first].step
    if amount < LEAST_SPACINGS * trough_spacing(times, values, gained / seconds):
        return None
    return Rise(
        start=moments[0],
        end=moments[-1],
        start_level=floor[0],
        amount=amount,
        per_second=gained / seconds,
        per_step=gained / steps if steps > 0 else None,
        pause_seconds=pause,
        distinct_steps=len({moments[mark].step for mark in marks}),
        clean=_scatter(times, values, floor) < amount / 20,
    )


def _without_outliers(
    times: list[float], floor: list[float], edges: list[float], kept: list[float]
) -> list[float]:
    """The floor from zero, with each bin's gain scaled to what is kept of it."""
    totals = [0.0, *accumulate(kept)]
    width = (times[-1] - times[0]) / BINS
    levels = []
    for seconds, level in zip(times, floor, strict=True):
        index = min(int((seconds - times[0]) / width), BINS - 1)
        gain = edges[index + 1] - edges[index]
        share = (level - edges[index]) / gain if gain > 0 else 0.0
        levels.append(totals[index] + share * kept[index])
    return levels


def trough_spacing(times: list[float], values: Sequence[float], slope: float) -> float:
    """The gap between the lowest few readings, which is how far the lowest may miss the floor."""
    level = [value - slope * seconds for seconds, value in zip(times, values, strict=True)]
    parts = min(len(level) // 5, 6)
    if not parts:
        return 0.0
    cuts = [len(level) * part // parts for part in range(parts + 1)]
    lowest = (sorted(level[first:last])[:3] for first, last in pairwise(cuts))
    return median((third - first) / 2 for first, _, third in lowest)


def _scatter(times: list[float], values: Sequence[float], floor: list[float]) -> float:
    """How far the troughs of successive stretches lie above the floor, on average."""
    stretches = 8
    width = (times[-1] - times[0]) / stretches
    cuts = [bisect_left(times, times[0] + width * edge) for edge in range(stretches)]
    excess = [min(values[a:b]) - floor[a] for a, b in pairwise(cuts) if a < b]
    return sum(excess) / len(excess)


def recent_gain(series: Series, seconds: float) -> float:
    """How much the floor rose over the last `seconds`, whatever the shape of the rise."""
    now = series.times[-1]
    settled = series.lowest(now - seconds / 4)
    return max(0.0, settled - series.lowest(now - seconds * 1.25, now - seconds))
