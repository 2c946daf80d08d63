"""Tests whether memory grows steadily, as a slope or in repeated jumps, and measures how fast.

The test looks at the floor: the level that memory has not fallen below since. Peaks do not move it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import median

from leakwatch.analysis.leaks.series import Series, floor_of, troughs
from leakwatch.model.readings import Moment

# At about one reading a second, a shorter window has too few readings to show a trend.
SHORTEST_WINDOW_SECONDS = 6.0
# Each window tried is this much shorter than the last, so that one of them fits any three jumps.
WINDOW_RATIO = 1.2
# A window is cut into this many bins, four to each third.
BINS = 12
# A bin that gains this many times more than the third largest is a one-off, and is left out.
ONE_OFF_RATIO = 2.6
# Each third of the window must have this share of the growth. Four equal jumps give 0.25.
LEAST_SHARE = 0.18
# A random walk often rises, but seldom without falls and seldom in a straight line. So growth is
# "clear" if it is this many times its falls, or this many times its deviation from a line. At the
# given share of that, it is worth a trace. `make bench ARGS=simulate` shows the effect.
TIMES_ITS_FALLS, TIMES_ITS_BENDS, WORTH_A_TRACE = 45, 18, 0.13
# Sampling noise seldom strays further than this many times its median deviation.
TIMES_ITS_NOISE = 5


@dataclass(frozen=True)
class Growth:
    start: Moment
    end: Moment
    start_level: float
    amount: float
    per_second: float
    per_step: float | None = None
    pause_seconds: float = 0.0  # the longest gap between two rises
    # At how many different steps the floor rose. It is 0 unless steps passed throughout the window.
    recurrences: int = 0
    is_clear: bool = True  # too large and too even to be a random walk
    works: frozenset[int] = frozenset()  # the kinds of step that it came with
    is_final: bool = False  # the run ended meanwhile, so no more will be known

    @property
    def seconds(self) -> float:
        return self.end.seconds - self.start.seconds

    def part(self, share: float) -> Growth:
        return replace(
            self,
            amount=self.amount * share,
            per_second=self.per_second * share,
            per_step=self.per_step and self.per_step * share,
        )


def windows(longest: float, shortest: float, ratio: float = WINDOW_RATIO) -> Iterator[float]:
    while longest >= shortest:
        yield longest
        longest /= ratio


def find_growth(
    series: Series, least: Callable[[float], float], longest: float = math.inf
) -> Growth | None:
    """The steady growth of at least `least(seconds)` over the longest window that has one."""
    longest = min(series.span_seconds, longest)
    offset = series.index_at(longest)
    if series.values[-1] - min(series.values[offset:]) < least(0):
        return None
    floor = floor_of(series.values[offset:])
    for length in windows(longest, max(SHORTEST_WINDOW_SECONDS, series.shortest_window)):
        first = series.index_at(length)
        start, needed = floor[first - offset], least(length)
        if floor[-1] - start < least(0):
            break
        early = floor[series.index_at(length * 2 / 3) - offset]
        if early - start < LEAST_SHARE * needed:
            continue
        if floor[series.index_at(length / 3) - offset] - early >= LEAST_SHARE * needed:
            growth = steady_growth(series.moments[first:], series.values[first:])
            if growth and growth.amount >= least(growth.seconds):
                return growth
    return None


def steady_growth(
    moments: Sequence[Moment], values: Sequence[float], parts: int = 3, by_steps: bool = False
) -> Growth | None:
    """The growth of the floor over these readings, or None unless each of `parts` has a share of it.
    The parts are equal in time, or else in steps."""
    if len(moments) <= parts:
        return None
    times, floor = [moment.seconds for moment in moments], floor_of(values)
    axis = [float(moment.step) for moment in moments] if by_steps else times
    width = (axis[-1] - axis[0]) / BINS
    middles = [(earlier + later) / 2 for earlier, later in pairwise(axis)]
    edges = [bisect_left(middles, axis[0] + width * edge) for edge in range(BINS + 1)]
    gains = [floor[last] - floor[first] for first, last in pairwise(edges)]
    limit, typical = ONE_OFF_RATIO * sorted(gains)[-parts], median(gains)
    # A bin that follows a gap in the readings gets that whole gap's gain, so allow it more.
    spans = [max((axis[last] - axis[first]) / width, 1) for first, last in pairwise(edges)]
    kept = [
        gain if gain <= limit * span else typical for gain, span in zip(gains, spans, strict=True)
    ]
    kept[-1] = min(kept[-1], max(kept[:-1]) * spans[-1])  # the last reading may be a peak
    amount, each = sum(kept), BINS // parts
    if (
        amount <= 0
        or min(sum(kept[at : at + each]) for at in range(0, BINS, each)) < LEAST_SHARE * amount
    ):
        return None
    chance = _within_chance(times, values)
    if amount < WORTH_A_TRACE * chance:
        return None

    rises = (
        (floor[at + 1] - floor[at]) * (part / gain if gain else 0)
        for (first, last), part, gain in zip(pairwise(edges), kept, gains, strict=True)
        for at in range(first, last)
    )
    levels = [0.0, *accumulate(rises)]
    # Where the floor passes each tenth of its rise. Measuring from just after one rise to just
    # after another gives the exact rate for slopes and jumps alike.
    marks = [bisect_left(levels, amount * (tenth + 0.5) / 10) for tenth in range(10)]
    first, last = marks[0], marks[-1]
    gained, steps = levels[last] - levels[first], moments[last].step - moments[first].step
    start, end = bisect_right(levels, 0.01 * amount) - 1, bisect_left(levels, 0.99 * amount)
    return Growth(
        start=moments[start],
        end=moments[end],
        start_level=floor[start],
        amount=amount,
        per_second=gained / (times[last] - times[first]),
        per_step=gained / steps if steps > 0 else None,
        pause_seconds=max(times[later] - times[mark] for mark, later in pairwise(marks)),
        recurrences=len({moments[mark].step for mark in marks}) * has_steps_throughout(moments),
        is_clear=amount >= chance,
        works=frozenset(moment.work for moment in moments[first:last]),
    )


def steady_at_any_pace(
    moments: Sequence[Moment], values: Sequence[float], parts: int = 3
) -> Growth | None:
    """Growth that is steady in time or in steps, since a look at the heap slows the program."""
    growth = steady_growth(moments, values, parts)
    if growth or not has_steps_throughout(moments):
        return growth
    growth = steady_growth(moments, values, parts, by_steps=True)
    return growth if growth and growth.is_clear else None


def middle_slope(moments: Sequence[Moment], values: Sequence[float]) -> float:
    """The slope of noisy values that have no floor. It is 0 unless each quarter's median is above
    the previous one's, and the whole rise is well above the noise."""
    times = [moment.seconds for moment in moments]
    quarters = [slice(len(times) * at // 4, len(times) * (at + 1) // 4) for at in range(4)]
    when, middles = ([median(column[part]) for part in quarters] for column in (times, values))
    rise = middles[-1] - middles[0]
    slope = rise / (when[-1] - when[0])
    rest = [value - slope * seconds for seconds, value in zip(times, values, strict=True)]
    centre = median(rest)
    noise = median(abs(value - centre) for value in rest)
    is_even = min(later - it for it, later in pairwise(middles)) >= LEAST_SHARE * rise
    return slope if is_even and rise > TIMES_ITS_NOISE * noise else 0.0


def has_steps_throughout(moments: Sequence[Moment]) -> bool:
    """Whether a step passed in each third of the time."""
    began, length = moments[0].seconds, moments[-1].seconds - moments[0].seconds
    cuts = (
        bisect_right(moments, began + length * thirds / 3, key=lambda moment: moment.seconds) - 1
        for thirds in (1, 2)
    )
    first, early, late, last = (moments[at].step for at in (0, *cuts, -1))
    return first < early < late < last


def _within_chance(times: Sequence[float], values: Sequence[float]) -> float:
    """The most growth that a random walk with these ups and downs could show."""
    fine = troughs(times, values, 2 * BINS)
    falls = math.hypot(*(min(later - level, 0) for level, later in pairwise(fine)))
    # Under a sawtooth, only the troughs of long stretches reach the floor. Ignore the largest gain.
    gains = sorted(later - level for level, later in pairwise(troughs(times, values, 9)))[:-1]
    bends = math.dist(gains, [gains[3]] * 7) if len(gains) == 7 else math.inf
    return min(TIMES_ITS_FALLS * falls, TIMES_ITS_BENDS * bends)
