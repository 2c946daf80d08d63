"""How far two runs of the same code may differ on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence

from leakwatch.analysis.oom.account import line_of
from leakwatch.analysis.oom.peaks import SAMPLE_BYTES
from leakwatch.model.comparison import Change
from leakwatch.model.readings import MIB
from leakwatch.report import Breakdown

# The allocator's holes and the timing of threads move a peak by up to this share, or this much.
NOISE_SHARE, LEAST_NOISE_BYTES = 0.03, 2 * MIB
# However large the process, this much is no noise if lines or holders have most of it.
NAMED_NOISE_BYTES, MOST_OF_IT = 16 * MIB, 0.5
# Holes that move a peak by more than this share are fragmentation, and count.
MOST_HOLES_SHARE = 0.15
# A worker that gains less than this leaves no record, and may come and go unseen.
UNSEEN_BYTES = 8 * MIB


def noise_of(size: int) -> int:
    """`size` is without mapped files."""
    return max(round(NOISE_SHARE * size), LEAST_NOISE_BYTES)


def without_rough(growth: int, rough_growth: int) -> int:
    """A rough part, such as leakwatch's own memory, may explain a change but never make one."""
    return sorted((0, growth - rough_growth, growth))[1]


def in_holes(growth: int, changes: Sequence[Change], old: Breakdown, new: Breakdown) -> int:
    """The part of a peak's growth that the allocator's holes may have made or, if negative, hidden.

    Holes depend on addresses and timing, and move the peak of a loop with large tensors by a tenth.
    What a step's lines had is itself uncertain, so only new code is taken to have been hidden.
    """
    known = sum(it.growth for it in changes)
    of_new_code = sum(max(it.growth, 0) for it in changes if _is_new_code(it))
    if growth > 0 and (unknown := growth - max(known, of_new_code, 0)) > 0:
        return min(unknown, new.free_bytes)
    if (hidden := min(known, of_new_code) - growth) > 0 and min(known, of_new_code) > 0:
        return -min(hidden, old.free_bytes)
    return max(growth - min(known, 0), -old.free_bytes) if growth < min(known, 0) else 0


def _is_new_code(change: Change) -> bool:
    """What is older than the watch counts too, since it is measured and stays."""
    site, old = change.site, change.site_before
    if site and site.action == "allocates":
        return bool(site.file) and (old is None or old.source != site.source)
    return change.kind in (None, "older")


def lowered_if_named(noise: int, growth: int, changes: Sequence[Change]) -> int:
    return min(noise, NAMED_NOISE_BYTES) if named_share(changes, growth) > MOST_OF_IT else noise


def named_share(changes: Sequence[Change], growth: int) -> float:
    named = sum(it.growth for it in changes if it.site or (it.holder and not it.kind))
    return named / growth if growth else 0


def sampling_error(change: Change, parts: Breakdown) -> float:
    """Three standard deviations of the difference between two estimates from samples."""
    sampled = (it for at, it in enumerate(parts.lines) if at in parts.sampled)
    own = (it for it in sampled if change.site and line_of(it) == line_of(change.site))
    size = parts.imported_bytes if change.kind == "imports" else sum(it.bytes or 0 for it in own)
    return 3 * math.sqrt(max(2 * size - change.growth, 0) * SAMPLE_BYTES) if size else 0
