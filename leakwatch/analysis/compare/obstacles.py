"""What keeps two runs from being compared. The earlier run is called A, and the later one B."""

from __future__ import annotations

from typing import Literal, NamedTuple

from leakwatch.analysis.job import ranks_in
from leakwatch.report import Report
from leakwatch.support import units

# A longer run has had more chances of a peak, and more time to fill its buffers and show a leak.
# Twice the batch size halves the steps, and is a change that should get an answer.
MOST_LENGTH_FACTOR = 3.0
# With no steps, lengths are times, and a busy machine can add this much to a short run.
SLOW_START_SECONDS = 5.0

_STATES = {
    "running": "is still running",
    "silent": "has stopped reporting, but has not ended",
    "killed": "was killed before its end",
}


class Obstacle(NamedTuple):
    why: str
    # A run that was cut short might have gone higher, so one answer is still sure.
    sure_verdict: Literal["pass", "regression"] | None = None


def find_obstacle(before: Report, after: Report) -> Obstacle | None:
    if before.out_of_memory and after.out_of_memory:
        return Obstacle("both runs ran out of memory, so neither shows how much it needs")
    if before.state != "finished" and not before.out_of_memory:
        return Obstacle(f"A {_STATES[before.state]}, so its peaks may be too low")
    for name, report in (("A", before), ("B", after)):
        if not any(it.vitals for it in report.processes):
            return Obstacle(f"{name} ended before its memory was measured")
    if after.out_of_memory:
        return Obstacle("B ran out of memory, so its peaks are lower than its needs", "regression")
    if after.state != "finished":
        why = f"B {_STATES[after.state]}, so its peaks may be too low"
        return _of_setup(before, after) or Obstacle(why, _unless(before.out_of_memory))
    if before.out_of_memory:
        return Obstacle("A ran out of memory, so its peaks are lower than its needs", "pass")
    return _of_setup(before, after) or _of_length(before, after)


def _unless(is_earlier_cut_short: object) -> Literal["regression"] | None:
    return None if is_earlier_cut_short else "regression"


def _of_setup(before: Report, after: Report) -> Obstacle | None:
    old, new = (max(len(ranks_in(it)), 1) for it in (before, after))
    if old != new:
        return Obstacle(
            f"A has {old} rank{'s' * (old > 1)} and B has {new}, so each did other work"
        )
    if _uses_a_gpu(before) != _uses_a_gpu(after):
        used, other = ("A", "B") if _uses_a_gpu(before) else ("B", "A")
        return Obstacle(f"{used} used a GPU and {other} did not")
    return None


def _uses_a_gpu(report: Report) -> bool:
    return any(it.device for it in report.peaks) or any(
        it.vitals and it.vitals.gpu_reserved_bytes for it in report.processes
    )


def _of_length(before: Report, after: Report) -> Obstacle | None:
    old: float
    new: float
    if before.step or after.step:
        old, new = before.step or 0, after.step or 0
        lengths, slack = f"A made {old:,} steps and B {new:,}", 0.0
    else:
        old, new = ((it.updated or 0) - (it.started or 0) for it in (before, after))
        lengths = f"A took {units.duration(old)} and B {units.duration(new)}"
        slack = SLOW_START_SECONDS
    if max(old, new) <= max(MOST_LENGTH_FACTOR * min(old, new), min(old, new) + slack):
        return None
    why = f"their lengths are very different ({lengths}), and a longer run has more time to grow"
    return Obstacle(why, "regression" if new < old else None)
