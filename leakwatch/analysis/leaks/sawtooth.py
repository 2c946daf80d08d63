"""Finds a sawtooth, memory that rises and drops repeatedly, that is tall enough to check for garbage."""

from __future__ import annotations

from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.history import History
from leakwatch.analysis.leaks.metrics import HEAP, PEAKS
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.analysis.leaks.verdict import has_lasted

# A heap inspection pauses the program, so one line must hold this share of the process.
LEAST_SHARE = 1 / 3


def tall_sawtooth(history: History, rising: Growth | None) -> Suspect | None:
    """`rising` is the growth of the peaks, if any. Without it, each line is inspected only once."""
    trace, heap = history.trace, history.series[HEAP]
    line, size = (trace and trace.largest(HEAP)) or (None, 0.0)
    is_tall = size >= max(PEAKS.least_amount, LEAST_SHARE * history.process_bytes)
    if not (trace and line and is_tall and heap.sawtooth_period_seconds):
        return None
    if rising and has_lasted(rising):
        return Suspect(PEAKS, rising, {line: rising.per_second})
    if line in trace.explained[PEAKS]:
        return None
    growth = Growth(history.start, history.now, 0, size, size / history.seconds, is_clear=False)
    return Suspect(PEAKS, growth, {line: growth.per_second}, is_sawtooth=True)
