"""The memory that a process usually has, once it has started up."""

from __future__ import annotations

from statistics import median_low

from leakwatch.analysis.leaks.history import History
from leakwatch.analysis.leaks.metrics import ANONYMOUS


def level_of(history: History) -> int | None:
    """The median in the later half of the readings' time, which neither a phase nor the end moves."""
    series = history.series.get(ANONYMOUS)
    if series is None:
        return None
    middle = (series.times[0] + series.times[-1]) / 2
    later = (it for at, it in zip(series.times, series.values, strict=True) if at >= middle)
    return round(median_low(later))
