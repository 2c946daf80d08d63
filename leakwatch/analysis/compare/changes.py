"""Divides a difference between two runs among lines and holders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from leakwatch.analysis.compare.lines import match_lines
from leakwatch.analysis.oom.account import NAMES, line_of
from leakwatch.model.comparison import Change
from leakwatch.report import Role, Site, Use, UseKind

MOST_CHANGES = 8
# A change is listed if it is this share of the whole difference, and half of the noise.
LEAST_SHARE = 0.1


class Row(NamedTuple):
    """The bytes of one line in one run or, where no line is known, of one holder or kind."""

    bytes: int
    site: Site | None = None
    holder: str | None = None
    role: Role | None = None
    kind: UseKind | None = None


def row_of_kind(kind: UseKind, size: int) -> Row:
    return Row(size, holder=NAMES[kind], kind=kind)


def rows_of(uses: Iterable[Use]) -> list[Row]:
    """Leaves out the rest. What a use has beyond its lines goes to its holder."""
    rows = []
    for use in uses:
        rows += [Row(it.bytes or 0, it, use.holder, use.role, use.kind) for it in use.sites]
        left = use.bytes - sum(site.bytes or 0 for site in use.sites)
        if left > 0 and (use.holder or use.role):
            rows.append(Row(left, use.assigned_at, use.holder, use.role, use.kind))
    return rows


def changes_between(before: Sequence[Row], after: Sequence[Row]) -> list[Change]:
    """Rows are the same if their lines match, or else if one has no line and their holders do."""
    olds, news = _joined(before), _joined(after)
    lined_olds, lined_news = ([it for it in rows if it.site] for rows in (olds, news))
    lines = match_lines(*([it.site for it in rows if it.site] for rows in (lined_olds, lined_news)))
    earlier = {lined_news[new]: lined_olds[old] for new, old in lines.items()}
    left = [it for it in olds if it not in earlier.values()]
    for new in sorted(news, key=lambda it: it.site is not None):
        alike = [it for it in left if _has_same_holder(it, new)] if new not in earlier else []
        if old := min(alike, key=lambda it: it.site is not None, default=None):
            earlier[new] = old
            left.remove(old)
    found = [_change(earlier.get(new), new, before, after) for new in news]
    return found + [Change(-it.bytes, it.site, it.site, it.holder, it.role, it.kind) for it in left]


def worth_listing(changes: Sequence[Change], growth: int, noise: int) -> tuple[Change, ...]:
    """The large ones, and last the rest, with which they add up to `growth`."""
    least, way = max(LEAST_SHARE * abs(growth), noise / 2), 1 if growth > 0 else -1
    large = sorted(changes, key=lambda it: -abs(it.growth))[:MOST_CHANGES]
    listed = [it for it in large if abs(it.growth) >= least]
    listed.sort(key=lambda it: way * it.growth < 0)
    rest = growth - sum(it.growth for it in listed)
    return (*listed, *[Change(rest)] * bool(rest))


def _joined(rows: Sequence[Row]) -> list[Row]:
    """One for each line. It has a holder or a role if most of the line's bytes have."""
    alike: dict[object, list[Row]] = {}
    for row in rows:
        alike.setdefault(line_of(row.site) if row.site else row[2:], []).append(row)
    joined = []
    for these in alike.values():
        largest, size = max(these, key=lambda it: it.bytes), sum(it.bytes for it in these)
        row = largest._replace(bytes=size) if 2 * largest.bytes >= size else Row(size)
        joined.append(row._replace(site=largest.site and replace(largest.site, bytes=size)))
    return joined


def _has_same_holder(old: Row, new: Row) -> bool:
    are_both_recorded = all(it.site and it.site.action == "allocates" for it in (old, new))
    return old[2:] == new[2:] and any(old[2:]) and not are_both_recorded


def _change(old: Row | None, new: Row, before: Sequence[Row], after: Sequence[Row]) -> Change:
    site, site_before = new.site, old and old.site
    if site and site_before:
        site = replace(site, stack=_most_grown(site_before, site, before, after).stack)
    growth = new.bytes - (old.bytes if old else 0)
    return Change(growth, site, site_before, new.holder, new.role, new.kind)


def _most_grown(old: Site, new: Site, before: Sequence[Row], after: Sequence[Row]) -> Site:
    """A line such as `trainer.train()` allocates in many of a library's functions."""
    growths, sites = Counter[str](), {}
    for rows, line, sign in ((before, old, -1), (after, new, 1)):
        for row in rows:
            if row.site and row.site.stack and line_of(row.site) == line_of(line):
                growths[row.site.stack[0].function] += sign * row.bytes
                sites[row.site.stack[0].function] = row.site
    return sites[max(growths, key=lambda name: abs(growths[name]))] if growths else new
