"""Compares the peaks and levels of processes on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from leakwatch.analysis.compare.changes import (
    Row,
    changes_between,
    row_of_kind,
    rows_of,
    worth_listing,
)
from leakwatch.analysis.compare.groups import Group, Member
from leakwatch.analysis.oom.account import NAMES, line_of
from leakwatch.analysis.oom.host_uses import INHERITED_PAGES
from leakwatch.analysis.oom.peaks import LEAST_OLDER_BYTES, SAMPLE_BYTES
from leakwatch.model.comparison import Change, Difference
from leakwatch.model.readings import MIB
from leakwatch.report import Breakdown, Peak, Site, Usage, Use

# The allocator's holes and the timing of threads move a peak by up to this share, or this much.
NOISE_SHARE, LEAST_NOISE_BYTES = 0.03, 2 * MIB
# However large the process, this much is no noise if lines or holders have most of it.
NAMED_NOISE_BYTES, MOST = 16 * MIB, 0.5
# A worker that gains less than this leaves no record, and may come and go unseen.
UNSEEN_BYTES = 8 * MIB


class Height(NamedTuple):
    """One process at its peak."""

    member: Member
    peak: Peak
    parts: Breakdown
    copied_bytes: int = 0  # of its parent's pages, which its RSS does not show

    @property
    def counted_bytes(self) -> int:
        """Mapped files come and go with the page cache, and inherited pages count for the parent."""
        left_out = self.parts.mapped_bytes + self.parts.inherited_bytes
        return max(self.peak.bytes - left_out, 0) + self.copied_bytes


def noise_of(size: int) -> int:
    """`size` is without mapped files."""
    return max(round(NOISE_SHARE * size), LEAST_NOISE_BYTES)


def without_ours(growth: int, our_growth: int) -> int:
    """leakwatch's own memory is only an estimate, so it may explain a change but never make one."""
    return sorted((0, growth - our_growth, growth))[1]


def lowered_if_named(noise: int, growth: int, changes: Sequence[Change]) -> int:
    return min(noise, NAMED_NOISE_BYTES) if _named_share(changes, growth) > MOST else noise


def _named_share(changes: Sequence[Change], growth: int) -> float:
    named = sum(it.growth for it in changes if it.site or (it.holder and not it.kind))
    return named / growth if growth else 0


def heights_of(group: Group | None, other: Group | None) -> list[Height]:
    """The highest first. `other` is the same group in the other run: both are measured alike."""
    everyone = [it for each in (group, other) if each for it in each.members]
    copies = any(each.kind == "copy_on_write" for it in everyone for each in it.findings) and all(
        each and any(map(_private_bytes, each.members)) for each in (group, other)
    )
    found = [
        Height(it, it.peak, it.peak.breakdown or Breakdown(), _copied_bytes(it) * copies)
        for it in (group.members if group else ())
        if it.peak
    ]
    return sorted(found, key=lambda it: -it.counted_bytes)


def _private_bytes(member: Member) -> int:
    return (member.process.vitals and member.process.vitals.private_bytes) or 0


def _copied_bytes(member: Member) -> int:
    vitals = member.process.vitals
    gained = vitals.anonymous_bytes - member.inherited_bytes if vitals else 0
    return max(min(_private_bytes(member) - gained, member.inherited_bytes), 0)


def peak_difference(name: str, old: Height | None, new: Height | None) -> Difference:
    before, after = (it and it.peak.bytes + it.copied_bytes for it in (old, new))
    growth = (new.counted_bytes if new else 0) - (old.counted_bytes if old else 0)
    noise = noise_of(min(it.peak.bytes - it.parts.mapped_bytes for it in (old, new) if it))
    if old and new:
        growth = without_ours(growth, new.parts.leakwatch_bytes - old.parts.leakwatch_bytes)
    changes = peak_changes(old, new)
    noise = lowered_if_named(noise if old and new else max(noise, UNSEEN_BYTES), growth, changes)
    # A forked worker that was not seen was as large as its parent.
    base = before or ((after or 0) - growth if new and new.parts.inherited_bytes else 0)
    return Difference(
        name,
        before,
        after,
        growth,
        noise,
        share=growth / base if base else None,
        not_counted=(after or 0) - (before or 0) - growth,
        changes=worth_listing(changes, growth, noise) * (abs(growth) > noise),
    )


def peak_changes(old: Height | None, new: Height | None) -> list[Change]:
    heights = [it for it in (old, new) if it]
    if not all(it.peak.breakdown for it in heights):
        has_uses = all(it.peak.uses for it in heights)
        before, after = (rows_of(it.peak.uses) if it and has_uses else [] for it in (old, new))
        return changes_between(before, after)
    changes = changes_between(*(_rows_of(it, it.parts.lines) if it else [] for it in (old, new)))
    if not (old and new):
        return changes
    # What a step has freed stays as holes, so the peak may come when its line has little.
    growth = new.counted_bytes - old.counted_bytes
    fullest = changes_between(
        *(_rows_of(it, it.parts.fullest_lines or it.parts.lines) for it in heights)
    )
    if _named_share(changes, growth) < min(_named_share(fullest, growth), MOST):
        changes = fullest
    changes = [it for it in changes if abs(it.growth) > _sampling_error(it, new.parts)]
    # What is older than the watch has no recorded line, but the look at its end knows the holders.
    held = _usage_changes(old.member, new.member) or _older_changes(old.parts, new.parts)
    held = [it for it in held if _is_unrecorded(it)]
    older = new.parts.older_bytes - old.parts.older_bytes
    older -= min(max(sum(it.growth for it in held), min(older, 0)), max(older, 0))
    return [*changes, *held, Change(older, holder=NAMES["older"], kind="older")]


def _sampling_error(change: Change, parts: Breakdown) -> float:
    """Three standard deviations of the difference between two estimates from samples."""
    sampled = (parts.lines[at] for at in parts.sampled if at < len(parts.lines))
    own = (it for it in sampled if change.site and line_of(it) == line_of(change.site))
    size = parts.imported_bytes if change.kind == "imports" else sum(it.bytes or 0 for it in own)
    return 3 * math.sqrt(max(2 * size - change.growth, 0) * SAMPLE_BYTES) if size else 0


def _is_unrecorded(change: Change) -> bool:
    sites = filter(None, (change.site, change.site_before))
    return not change.kind and all(site.action == "stores" for site in sites)


def _rows_of(height: Height, lines: Sequence[Site]) -> list[Row]:
    usage, parts = height.member.usage, height.parts
    uses = (*(usage.uses if usage else ()), *height.peak.uses)
    holders = {line_of(site): it.holder for it in uses if it.holder for site in it.sites}
    # The recorded lines are of a lower moment if the peak came before the watch.
    lines = lines if height.peak.time else ()
    return [
        *(Row(site.bytes or 0, site, holders.get(line_of(site))) for site in lines),
        row_of_kind("imports", parts.imported_bytes),
        row_of_kind("shared", parts.shared_bytes),
        Row(height.copied_bytes, holder=INHERITED_PAGES, kind="inherited"),
    ]


def _usage_changes(old: Member, new: Member) -> list[Change]:
    """Between the last looks at the heap, if both runs had one."""
    if not (old.usage and new.usage and _has_holders(old.usage) and _has_holders(new.usage)):
        return []
    return changes_between(rows_of(_data_of(old.usage)), rows_of(_data_of(new.usage)))


def _older_changes(old: Breakdown, new: Breakdown) -> list[Change]:
    """A worker looks at its heap as its watch begins, unless it has next to nothing by then."""
    if any(it.holders is None and it.older_bytes >= LEAST_OLDER_BYTES for it in (old, new)):
        return []
    return changes_between(rows_of(old.holders or ()), rows_of(new.holders or ()))


def _has_holders(usage: Usage) -> bool:
    return usage.note is None or any(it.holder for it in _data_of(usage))


def _data_of(usage: Usage) -> list[Use]:
    """The other kinds are rough estimates, and a holder's few sampled lines do not bound it."""
    data = (it for it in usage.uses if not it.kind)
    return [
        replace(it, sites=(replace(it.sites[0], bytes=it.bytes),)) if it.sites else it
        for it in data
    ]


def level_difference(name: str, before: Group, after: Group) -> Difference | None:
    """Of the highest in each group, and without what a worker was forked with."""
    old, new = (max(it.members, key=_level_bytes) for it in (before, after))
    if not (old.process.level_bytes and new.process.level_bytes):
        return None
    growth = _level_bytes(new) - _level_bytes(old)
    changes = _usage_changes(old, new)
    noise = lowered_if_named(noise_of(old.process.level_bytes), growth, changes)
    return Difference(
        name,
        old.process.level_bytes,
        new.process.level_bytes,
        growth,
        noise,
        share=growth / old.process.level_bytes,
        not_counted=new.process.level_bytes - old.process.level_bytes - growth,
        changes=worth_listing(changes, growth, noise) * (abs(growth) > noise),
    )


def _level_bytes(member: Member) -> int:
    level = member.process.level_bytes
    return max(level - member.inherited_bytes, 0) if level else -1
