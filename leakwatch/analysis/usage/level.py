"""The memory that a process usually has, once it has started up."""

from __future__ import annotations

from statistics import median_low

from leakwatch.analysis.leaks.history import History
from leakwatch.analysis.leaks.metrics import ANONYMOUS

# With no steps to go by, a process is taken to be starting up for this long.
START_UP_SECONDS = 10.0


def level_of(history: History) -> int | None:
    """The median in the later half of the readings' time, which neither a phase nor the end moves."""
    series = history.series.get(ANONYMOUS)
    if series is None or not (history.now.step or history.seconds >= START_UP_SECONDS):
        return None
    middle = (series.times[0] + series.times[-1]) / 2
    later = (it for at, it in zip(series.times, series.values, strict=True) if at >= middle)
    return round(median_low(later))
