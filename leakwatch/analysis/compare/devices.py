"""Compares the peaks and levels of what a process has allocated on each GPU."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from statistics import median_low

from leakwatch.analysis.compare.changes import changes_between, rows_of, worth_listing
from leakwatch.analysis.compare.groups import Group
from leakwatch.model.comparison import Difference
from leakwatch.model.readings import MIB
from leakwatch.report import Peak

# The allocator counts exactly, but hands out a cached block whole if it is a little too large.
NOISE_SHARE, LEAST_NOISE_BYTES, MOST_NOISE_BYTES = 0.03, MIB // 16, 16 * MIB

_Pair = tuple[Peak | None, Peak | None]


def pair_devices(before: Group | None, after: Group | None) -> Iterator[_Pair]:
    """By name. The others are paired in order, since a job may be given another card."""
    olds, news = _highest(before), _highest(after)
    yield from ((olds[name], news[name]) for name in news if name in olds)
    yield from zip_longest(
        (olds[name] for name in sorted(olds.keys() - news.keys())),
        (news[name] for name in sorted(news.keys() - olds.keys())),
    )


def _highest(group: Group | None) -> dict[str, Peak]:
    peaks = (peak for member in (group.members if group else ()) for peak in member.devices)
    return {it.device or "": it for it in sorted(peaks, key=lambda peak: peak.bytes)}


def _noise_of(peak_bytes: int) -> int:
    return min(max(round(NOISE_SHARE * peak_bytes), LEAST_NOISE_BYTES), MOST_NOISE_BYTES)


def peak_difference(name: str, old: Peak | None, new: Peak | None) -> Difference:
    peaks = [it for it in (old, new) if it]
    before, after = (it.bytes if it else None for it in (old, new))
    growth = (after or 0) - (before or 0)
    noise = _noise_of(min(it.bytes for it in peaks))
    is_explained = all(it.uses for it in peaks)
    rows = (rows_of(it.uses) if it and is_explained else [] for it in (old, new))
    changes = worth_listing(changes_between(*rows), growth, noise)
    return Difference(
        *(name, before, after, growth, noise, "gpu", peaks[-1].device),
        share=growth / before if before else None,
        changes=changes * (abs(growth) > noise),
    )


def level_difference(name: str, old: Peak | None, new: Peak | None) -> Difference | None:
    if not (old and new and old.through_run and new.through_run):
        return None
    before, after = _level_bytes(old), _level_bytes(new)
    share = (after - before) / before if before else None
    noise = _noise_of(old.bytes)
    return Difference(name, before, after, after - before, noise, "gpu", new.device, share)


def _level_bytes(peak: Peak) -> int:
    """What usually stays allocated between two steps, in the later half of the run."""
    return median_low(least for _, least, _ in peak.through_run[len(peak.through_run) // 2 :])
