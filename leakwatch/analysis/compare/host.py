"""Compares the peaks and levels of processes on the host."""

from __future__ import annotations

from collections import Counter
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
from leakwatch.analysis.compare.groups import LOADER_WORKER, Group, Member
from leakwatch.analysis.compare.holders import older_changes, usage_changes
from leakwatch.analysis.compare.noise import (
    MOST_HOLES_SHARE,
    UNSEEN_BYTES,
    in_holes,
    lowered_if_named,
    noise_of,
    sampling_error,
    without_rough,
)
from leakwatch.analysis.oom.account import NAMES, line_of
from leakwatch.analysis.oom.host_uses import INHERITED_PAGES
from leakwatch.model.comparison import Change, Difference
from leakwatch.report import Breakdown, Peak, Site


class Height(NamedTuple):
    """One process at its peak."""

    member: Member
    peak: Peak
    parts: Breakdown
    copied_bytes: int = 0  # of its parent's pages, which its RSS does not show
    batch_bytes: int = 0  # of shared memory, which a loader's worker maps for a moment

    @property
    def rough_bytes(self) -> int:
        """The parts that are only estimates, or that depend on the moment."""
        return self.parts.leakwatch_bytes + self.batch_bytes

    @property
    def counted_bytes(self) -> int:
        """Mapped files come and go with the page cache, and inherited pages count for the parent."""
        left_out = self.parts.mapped_bytes + self.parts.inherited_bytes
        return max(self.peak.bytes - left_out, 0) + self.copied_bytes


def heights_of(group: Group | None, other: Group | None) -> list[Height]:
    """The highest first. `other` is the same group in the other run: both are measured alike."""
    if group is None:
        return []
    both = [it for it in (group, other) if it]
    copied = _copied_by_each(group, other)
    found = [Height(it, it.peak, _parts_of(it), copied) for it in group.members if it.peak]
    if not all(any(it.process.vitals for it in each.members) for each in both):
        # The record of a worker that was never seen alive has its shared memory among its files.
        found = [it._replace(parts=_with_shared_as_mapped(it.parts)) for it in found]
    elif group.key.role == LOADER_WORKER:
        # A record catches more or less of the batch that is being written.
        most = max(_parts_of(it).shared_bytes for each in both for it in each.members)
        found = [
            it._replace(
                parts=replace(it.parts, shared_bytes=most), batch_bytes=it.parts.shared_bytes
            )
            for it in found
        ]
    return sorted(found, key=lambda it: -it.counted_bytes)


def _parts_of(member: Member) -> Breakdown:
    return (member.peak and member.peak.breakdown) or Breakdown()


def _with_shared_as_mapped(parts: Breakdown) -> Breakdown:
    return replace(parts, mapped_bytes=parts.mapped_bytes + parts.shared_bytes, shared_bytes=0)


def _copied_by_each(group: Group, other: Group | None) -> int:
    """The least that any has copied, since one that is forked late also writes to its parent's holes."""
    both = [it for it in (group, other) if it]
    own, *others = ([it for it in each.members if _private_bytes(it)] for each in both)
    is_known = own and any(others) and any(map(_most_copy_much, both))
    return min(map(_copied_bytes, own)) if is_known else 0


def _most_copy_much(group: Group) -> bool:
    copying = (any(it.kind == "copy_on_write" for it in each.findings) for each in group.members)
    return 2 * sum(copying) > len(group.members)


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
    changes = peak_changes(old, new)
    if old and new:
        growth -= growth_in_holes(old, new, changes)
        growth = without_rough(growth, new.rough_bytes - old.rough_bytes)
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


def growth_in_holes(old: Height, new: Height, changes: Sequence[Change]) -> int:
    most = round(MOST_HOLES_SHARE * old.peak.bytes)
    found = in_holes(new.counted_bytes - old.counted_bytes, changes, old.parts, new.parts)
    return max(min(found, most), -most)


def peak_changes(old: Height | None, new: Height | None) -> list[Change]:
    heights = [it for it in (old, new) if it]
    if not all(it.peak.breakdown for it in heights):
        has_uses = all(it.peak.uses for it in heights)
        before, after = (rows_of(it.peak.uses) if it and has_uses else [] for it in (old, new))
        return changes_between(before, after)
    changes = changes_between(*(_rows_of(it) if it else [] for it in (old, new)))
    if not (old and new):
        return changes
    changes = [it for it in changes if abs(it.growth) > sampling_error(it, new.parts)]
    # What is older than the watch has no recorded line, but the look at its end knows the holders.
    held = usage_changes(old.member, new.member) or older_changes(old.parts, new.parts)
    held = [it for it in held if _is_unrecorded(it)]
    older = new.parts.older_bytes - old.parts.older_bytes
    older -= min(max(sum(it.growth for it in held), min(older, 0)), max(older, 0))
    return [*changes, *held, Change(older, holder=NAMES["older"], kind="older")]


def _is_unrecorded(change: Change) -> bool:
    sites = filter(None, (change.site, change.site_before))
    return not change.kind and all(site.action == "stores" for site in sites)


def _rows_of(height: Height) -> list[Row]:
    usage, parts = height.member.usage, height.parts
    uses = (*(usage.uses if usage else ()), *height.peak.uses)
    holders = {line_of(site): it.holder for it in uses if it.holder for site in it.sites}
    # The recorded lines are of a lower moment if the peak came before the watch.
    lines = _at_their_fullest(parts) if height.peak.time else []
    return [
        *(Row(site.bytes or 0, site, holders.get(line_of(site))) for site in lines),
        row_of_kind("imports", parts.imported_bytes),
        row_of_kind("shared", parts.shared_bytes),
        Row(height.copied_bytes, holder=INHERITED_PAGES, kind="inherited"),
    ]


def _at_their_fullest(parts: Breakdown) -> list[Site]:
    """What a step has freed stays as holes, so the peak may come when its line has little."""
    moments, sizes = (parts.lines, parts.fullest_lines), (Counter[object](), Counter[object]())
    for lines, size in zip(moments, sizes, strict=True):
        for site in lines:
            size[line_of(site)] += site.bytes or 0
    fuller = {line for line, size in sizes[1].items() if size > sizes[0][line]}
    kept = [it for it in parts.lines if line_of(it) not in fuller]
    return kept + [it for it in parts.fullest_lines if line_of(it) in fuller]


def level_difference(name: str, before: Group, after: Group) -> Difference | None:
    """Of the highest in each group, and without what a worker was forked with."""
    old, new = (max(it.members, key=_level_bytes) for it in (before, after))
    if not (old.process.level_bytes and new.process.level_bytes):
        return None
    growth = _level_bytes(new) - _level_bytes(old)
    changes = usage_changes(old, new)
    noise = lowered_if_named(
        noise_of(old.process.level_bytes) + max(map(_swing_bytes, (old, new))), growth, changes
    )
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


def _swing_bytes(member: Member) -> int:
    """A level is a few readings, which may have the holes or the passing blocks of any moment."""
    parts = _parts_of(member)
    is_loader = member.process.role == LOADER_WORKER  # it has no steps to be read between
    return parts.free_bytes + is_loader * sum(it.bytes or 0 for it in parts.lines)


def _level_bytes(member: Member) -> int:
    level = member.process.level_bytes
    return max(level - member.inherited_bytes, 0) if level else -1
