"""Why the room ran out, and what to change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from leakwatch.analysis.leaks.series import floor_of
from leakwatch.analysis.oom.uses import NOT_MEMORY
from leakwatch.libraries import SHELL_CACHES
from leakwatch.model.flight import LimitUsage, RunUsage
from leakwatch.report import OutOfMemory, Report, Use, Why
from leakwatch.support.units import size

# Less than this share of the limit is not what took the room.
LEAST_SHARE = 0.05
# With fewer steps than this, none has been seen to fit: the second has the optimizer's state too.
LEAST_STEPS = 2
# Growth still goes on if the last third of its time has this share of it. Otherwise it was warm-up.
LATE_SHARE = 0.1
# Rates within this factor are the same.
SAME_PACE = 1.5


class Reason(NamedTuple):
    why: Why
    cause: str
    fix: str


LEAK = Reason(
    "leak",
    "Memory grew from step to step until no room was left.",
    "Stop keeping what the growing line makes, or cap what holds it.",
)
PEAK = Reason(
    "peak",
    "The steps had been fitting, and then one phase or batch needed more.",
    "Do that phase in smaller pieces, and reduce each piece, or write it to disk, instead of keeping it.",
)
ONE_ALLOCATION = Reason(
    "size",
    "One allocation asked for more than the whole limit.",
    "Check the shape and type of what this line makes. If they are right, make it in pieces or map it from a file.",
)
BUFFER = Reason(
    "size",
    "A buffer was filling up to a size that does not fit.",
    "Lower its capacity, or store its entries in a smaller type.",
)
WORKERS = Reason(
    "size",
    "Several processes each have their own copy of the same thing.",
    "Use fewer workers, or build it once and share it, as an array mapped from a file.",
)
NEW_WORKERS = WORKERS._replace(
    cause="Workers that had just been started did not fit beside the rest."
)
BEFORE_THE_STEPS = Reason(
    "size",
    "It did not fit before its steps had begun.",
    "Load the data in pieces or map it from a file, use a smaller model or batch, or raise the limit.",
)
NO_STEPS = BEFORE_THE_STEPS._replace(
    cause="It did not fit. No step was counted, so this is taken for loading, which a leak can look like."
)
TOO_TIGHT = Reason(
    "size",
    "The steps needed nearly all of the limit throughout.",
    "Use a smaller model, batch or data set, or raise the limit.",
)
NEIGHBOURS = Reason(
    "neighbours",
    "Processes outside the run took the room.",
    "End them, or give the run a limit of its own that they do not share.",
)
SHARED_MEMORY = Reason(
    "size",
    "/dev/shm is too small for what the processes pass to each other through it.",
    "Enlarge it, with Docker's `--shm-size` or a Kubernetes `emptyDir` in memory, "
    "or use fewer workers or smaller batches.",
)
SHARED_MEMORY_LEAK = Reason(
    "leak",
    "Shared memory grew from step to step until /dev/shm was full.",
    "Keep copies of what the workers send, and unlink each segment once it is used.",
)


def decide(
    gauge: LimitUsage,
    flight: RunUsage,
    uses: Sequence[Use],
    report: Report,
    requested_bytes: int | None,
) -> Reason:
    least = LEAST_SHARE * gauge.limit_bytes
    has_stepped = (flight.step or 0) - flight.first_step >= LEAST_STEPS
    surge = gauge.own_bytes - gauge.survived_bytes
    gained = gained_with_steps(gauge.floors, surge)
    if gauge.kind == "shared_memory":
        return SHARED_MEMORY_LEAK if gained > gauge.limit_bytes / 2 else SHARED_MEMORY
    findings = [each for each in (*report.findings, *report.ignored) if each.kind not in NOT_MEMORY]
    leaks = [each for each in findings if each.verdict == "leak"]
    leaked = sum(each.size or 0 for each in leaks)
    if not has_stepped:
        surge = gauge.own_bytes - leaked
    filling = sum(use.bytes for use in uses if use.ceiling)
    if sum(use.bytes for use in uses[:-1]) < gained / 2:  # no new block had it, so an old one did
        filling += min(gained, _unwritten_bytes(report))
    is_gradual = max(gained, leaked) >= max(surge, 1 if leaks else least) or (
        gained >= least and _has_kept_its_pace(gauge, flight, gained, surge)
    )
    if is_gradual and filling > max(gained / 2, leaked):
        reason = BUFFER
    elif (requested_bytes or 0) > gauge.limit_bytes:
        return ONE_ALLOCATION._replace(why="peak" if has_stepped else "size")
    elif is_gradual:
        worst = max(leaks, key=lambda each: each.size or 0, default=None)
        is_known = worst and worst.cause and leaked > gained / 4
        reason = Reason("leak", worst.cause or "", worst.fix or "") if worst and is_known else LEAK
    else:
        height = gauge.own_bytes - (gauge.floors[-1][1] if gauge.floors else 0)
        reason = _sudden(flight, uses, has_stepped, height + (requested_bytes or 0), least)
    growth = max(gained, leaked, 0) + max(surge, 0) + (requested_bytes or 0)
    return NEIGHBOURS if _is_crowded_out(gauge, flight, growth, reason) else reason


def with_leftovers(found: OutOfMemory) -> OutOfMemory:
    """Where a shell has kept much from earlier cells, that is the first thing to free."""
    sizes = {use.holder: use.bytes for use in found.uses}
    for keeper in SHELL_CACHES:
        amount = sizes.get(keeper.name, 0)
        if amount > LEAST_SHARE * (found.used or 0) and keeper.cause not in (found.cause or ""):
            cause = f"{found.cause} {keeper.cause} That takes {size(amount)}."
            found = replace(
                found, cause=cause, fix=f"{keeper.fix} If that is not enough: {found.fix}"
            )
    return found


def _sudden(
    flight: RunUsage, uses: Sequence[Use], has_stepped: bool, surge: int, least: float
) -> Reason:
    if not has_stepped:
        if len(uses) > 1 and len(uses[0].processes) > 1:
            return WORKERS
        return NO_STEPS if flight.step is None else BEFORE_THE_STEPS
    newcomers = sum(
        each.own_bytes for each in flight.processes[1:] if each.first_step == flight.step
    )
    if newcomers > max(surge / 2, least):
        return NEW_WORKERS
    return PEAK if surge >= least else TOO_TIGHT


def _has_kept_its_pace(gauge: LimitUsage, flight: RunUsage, gained: int, surge: int) -> bool:
    """Growth that went on no faster in one long last step is the same growth."""
    first, last = gauge.floors[0][0], gauge.floors[-1][0]
    return surge * (last - first) <= SAME_PACE * gained * (flight.time - last)


def _unwritten_bytes(report: Report) -> int:
    inside = (each.vitals for each in report.processes if each.alive and each.watched == "inside")
    return sum(max((it.heap_bytes or 0) - it.anonymous_bytes, 0) for it in inside if it)


def gained_with_steps(floors: Sequence[tuple[float, int]], surge: int) -> int:
    """One jump, such as a cache's that fills at once, counts no more than the next largest."""
    if len(floors) < 2:
        return 0
    levels = floor_of([level for _, level in floors])
    rises = [later - level for level, later in pairwise(levels)]
    cap = sorted(rises)[-2] if len(rises) > 1 else surge
    late = floors[-1][0] - (floors[-1][0] - floors[0][0]) / 3
    of_late = (rise for rise, (time, _) in zip(rises, floors[1:], strict=True) if time >= late)
    whole, lately = (sum(min(rise, cap) for rise in these) for these in (rises, of_late))
    return round(min(whole, lately / LATE_SHARE))


def _is_crowded_out(gauge: LimitUsage, flight: RunUsage, own_growth: int, reason: Reason) -> bool:
    """Whatever may be the run's is taken for the run's: pages shared by forks, and shared memory."""
    if gauge.kind != "memory" or flight.has_other_ranks:
        return False
    shared = sum(each.used_bytes for each in flight.gauges if each.kind == "shared_memory")
    most_own = max(gauge.own_bytes, shared + sum(each.anonymous_bytes for each in flight.processes))
    others = gauge.used_bytes - most_own
    came_since = others - max(gauge.others_at_start_bytes, 0)
    has_most = others > gauge.limit_bytes / 2 and reason.why != "leak"
    return has_most or came_since > max(own_growth, LEAST_SHARE * gauge.limit_bytes)
