"""Evidence in steps: a run that ends within seconds is judged by how many steps each kept as much."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import replace

from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.growth import Growth, steady_growth
from leakwatch.analysis.leaks.series import Series, floor_of
from leakwatch.model.readings import ORDINARY

# Warm-up is over within a few steps, or some dozens. This many that each keep memory are no warm-up.
LEAST_STEPS = 200
# Warm-up slows down. The later half of the steps must keep this share of what the earlier half did.
LEAST_LATE_SHARE = 0.6


def growth_of_short_run(
    series: Series, least: float, works: Collection[int] = (), parts: int = 3
) -> Growth | None:
    """The growth over all of a young series' steps. Given `works`, other work at the end is left out."""
    if series.span_seconds > ORDINARY.seconds or max(series.values) - min(series.values) < least:
        return None
    own = (at for at, moment in enumerate(series.moments) if not works or moment.work in works)
    end = max(own, default=0) + 1
    growth = steady_growth(series.moments[:end], series.values[:end], parts)
    is_with_steps = growth and growth.recurrences >= parts
    return (
        growth if growth and is_with_steps and growth.is_clear and growth.amount >= least else None
    )


def growth_at_each_step(series: Series, least: float, works: Collection[int] = ()) -> Growth | None:
    """The same, if hundreds of steps have each kept as much."""
    growth = growth_of_short_run(series, least, works)
    return growth if growth and _has_kept_at_each_step(series, growth) else None


def until_the_end(early: Sequence[Evidence], series: Series, least: float) -> list[Evidence]:
    """Brings early evidence up to the end of its run. There is none if the growth did not go on."""
    works = {work for each in early for work in each.growth.works}
    whole = growth_at_each_step(series, least, works)
    return [_scaled(each, whole.part(each.share)) for each in early] if whole else []


def _scaled(early: Evidence, growth: Growth) -> Evidence:
    scale = growth.amount / early.growth.amount
    sites = tuple(replace(it, bytes=it.bytes and round(it.bytes * scale)) for it in early.sites)
    return replace(early, growth=replace(growth, is_final=True), sites=sites, process_gain=math.inf)


def _has_kept_at_each_step(series: Series, growth: Growth) -> bool:
    first, last = growth.start.step, growth.end.step
    if last - first < LEAST_STEPS:
        return False
    steps, floor = [moment.step for moment in series.moments], floor_of(series.values)
    middle, end = (bisect_left(steps, step) for step in ((first + last) // 2, last))
    middle = min(middle, end - 1)
    late = (floor[end] - floor[middle]) / (steps[end] - steps[middle])
    return late >= LEAST_LATE_SHARE * (growth.per_step or 0)
