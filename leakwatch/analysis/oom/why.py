"""Why memory ran out. This is the one decision, for the host and for a GPU alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from leakwatch.analysis.leaks.series import floor_of
from leakwatch.libraries import SHELL_CACHES
from leakwatch.libraries.common_causes import PRELOAD
from leakwatch.report import Fix, Limit, OutOfMemory, Resource, Site, Use, Why
from leakwatch.support.units import size

# Less than this share of the limit is not what took the room.
LEAST_SHARE = 0.05
# With fewer steps than this, none has been seen to fit: the second has the optimizer's state too.
LEAST_STEPS = 2
# Growth still goes on if the last third of its time has this share of it. Otherwise it was warm-up.
LATE_SHARE = 0.1


class Reason(NamedTuple):
    why: Why
    cause: str
    fix: str
    freed_bytes: float | None = None
    fixes: tuple[Fix, ...] = ()


PEAK = Reason(
    "peak",
    "The steps had been fitting, and then one phase or batch needed more.",
    "Do that phase in smaller pieces, and keep none: add each to a total, "
    "copy it into one array made beforehand, or write it to disk.",
)
BUFFER = Reason(
    "size",
    "A buffer was filling up to a size that does not fit.",
    "Lower the capacity of the buffer, or store its entries in a smaller type.",
)


_FREE_ROWS = {
    "allocator": ("The allocator's holes, which were freed but not returned, take {}.", PRELOAD),
    "garbage": (
        "Reference cycles that wait for a collection take {}.",
        "Call `gc.collect()` now and then, or break the cycles.",
    ),
}


class Growth(NamedTuple):
    """What built up from step to step, beside what came at once in the end."""

    gradual_bytes: float
    sudden_bytes: float
    is_known_leak: bool = False  # which counts however small it is
    fills_a_buffer: bool = False


class MemorySource(ABC):
    """One memory that ran out: the figures that `decide` goes by, and the words for each answer."""

    growth: Growth
    peak_bytes = 0  # how far the last step went above the steps before it
    others_bytes = 0  # what is not the run's
    others_gained_bytes = own_gained_bytes = 0  # since the watch began

    def __init__(
        self, resource: Resource, limit: Limit, requested_bytes: int | None, steps_made: int
    ) -> None:
        self.resource, self.limit, self.requested_bytes = resource, limit, requested_bytes or 0
        self.has_stepped = steps_made >= LEAST_STEPS
        self.least_bytes = LEAST_SHARE * limit.bytes

    @abstractmethod
    def account(self, reason: Reason) -> tuple[Use, ...]: ...

    @abstractmethod
    def leak(self) -> Reason: ...

    @abstractmethod
    def too_much(self, is_peak: bool) -> Reason:
        """Which need to cut: one of the last step alone or, if it is no peak, any."""

    def buffer(self) -> Reason:
        return BUFFER

    def known_cause(self) -> Reason | None:
        """One that is plain from the last request, whoever else has memory."""
        return None

    def fragmentation(self) -> Reason | None:
        return None

    def neighbours(self, is_gradual: bool) -> Reason | None:
        """None if the run would not have fitted alone either."""
        return None


def decide(source: MemorySource) -> Reason:
    growth, least = source.growth, source.least_bytes
    least_gradual = 1 if growth.is_known_leak else max(least, 1)
    is_gradual = growth.gradual_bytes >= max(growth.sudden_bytes, least_gradual)
    if is_gradual and growth.fills_a_buffer:
        reason = source.buffer()
    elif is_gradual and source.requested_bytes <= source.limit.bytes:
        reason = source.leak()
    elif known := source.known_cause():
        return known
    else:
        is_peak = source.has_stepped and source.peak_bytes >= least
        reason = source.fragmentation() or source.too_much(is_peak)
    # A leak would have filled any room, so it is the neighbours' fault only if they grew more.
    others_have_most = source.others_bytes > source.limit.bytes / 2 and reason.why != "leak"
    if others_have_most or source.others_gained_bytes > max(source.own_gained_bytes, least):
        return source.neighbours(is_gradual) or reason
    return reason


def explain(source: MemorySource, time: float, at: Site | None, evidence: str) -> OutOfMemory:
    """The caller adds which process it was."""
    reason = decide(source)
    uses = source.account(reason)
    used = sum(use.bytes for use in uses)
    if source.resource != "gpu":  # whose fixes are ranked with all that they would free
        reason = _with_what_a_shell_keeps(_with_what_is_free(reason, uses, used), uses, used)
    return OutOfMemory(
        source.resource,
        reason.why,
        time=time,
        requested=source.requested_bytes or None,
        used=used,
        limit=source.limit.bytes or None,
        limit_source=source.limit.source or None,
        at=at,
        uses=uses,
        evidence=evidence,
        cause=reason.cause,
        fix=reason.fix,
        frees=None if reason.freed_bytes is None else round(reason.freed_bytes),
        fixes=reason.fixes,
    )


def _in_turn(first: str, second: str) -> str:
    return f"{first} If that is not enough, {second[:1].lower()}{second[1:]}" if second else first


def _with_what_is_free(reason: Reason, uses: Sequence[Use], used_bytes: int) -> Reason:
    """Large holes or garbage are part of the cause. Their fix comes first, unless a leak made them."""
    for use in uses:
        if use.kind in _FREE_ROWS and use.bytes > 2 * LEAST_SHARE * used_bytes:
            cause, fix = _FREE_ROWS[use.kind]
            reason = reason._replace(cause=f"{reason.cause} {cause.format(size(use.bytes))}")
            if fix not in reason.fix and (reason.why != "leak" or use.bytes > used_bytes / 2):
                reason = reason._replace(fix=_in_turn(fix, reason.fix))
    return reason


def _with_what_a_shell_keeps(reason: Reason, uses: Sequence[Use], used_bytes: int) -> Reason:
    """Where a shell has kept much from earlier cells, that is the first thing to free."""
    sizes = {use.holder: use.bytes for use in uses}
    for cache in SHELL_CACHES:
        amount = sizes.get(cache.name, 0)
        if amount > LEAST_SHARE * used_bytes and cache.cause not in reason.cause:
            reason = reason._replace(
                cause=f"{reason.cause} {cache.cause} That takes {size(amount)}.",
                fix=_in_turn(cache.fix, reason.fix),
            )
    return reason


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
