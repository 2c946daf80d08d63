"""The account of memory, for the host or a GPU: rows that add up to what is in use, the rest last."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from leakwatch.report import Role, Site, Use, UseKind

MOST_USES = 8
MOST_SITES = 3
# Anything smaller than this share of the program's own data is part of the rest.
LEAST_SHARE = 0.02
OTHERS, OTHER_RANKS = "processes outside the run", "other ranks and programs"
NAMES: dict[UseKind, str] = {
    "allocator": "the allocator's holes",
    "garbage": "garbage that waits for a collection",
    "leakwatch": "leakwatch itself",
    "mapped": "libraries' code and mapped files",
    "imports": "imported modules",
    "older": "what was there before the watch",
    "shared": "shared memory",
    "inherited": "pages from the fork that the parent no longer has",
}


def account(
    rows: Iterable[Use],
    used_bytes: int,
    processes: Sequence[str] = (),
    most_sites: int = MOST_SITES,
    background: Iterable[Use] = (),
    most_uses: int = MOST_USES,
    least_share: float = LEAST_SHARE,
) -> tuple[Use, ...]:
    """Joins the rows of each holder or line, ranks them, and adds the rest, which is in `processes`.

    The `background` rows are rougher, so each in turn gets only what the others have left.
    """
    rows = list(rows)
    left = used_bytes - sum(row.bytes for row in rows)
    for row in background:
        if (size := min(row.bytes, left)) > 0:
            rows.append(replace(row, bytes=size))
            left -= size
    alike: dict[object, list[Use]] = defaultdict(list)
    for row in rows:
        line = None if row.role or row.holder or not row.sites else line_of(row.sites[0])
        alike[row.role, row.holder, line].append(row)
    joined = scaled_to_fit([_joined(each, most_sites) for each in alike.values()], used_bytes)
    ranked = sorted(joined, key=lambda use: -use.bytes)
    listed = _worth_listing(ranked, used_bytes, most_uses, least_share)
    rest = max(used_bytes - sum(use.bytes for use in listed), 0)
    return (*listed, Use(rest, processes=tuple(processes)))


def line_of(site: Site) -> tuple[str | None, int | None]:
    return site.file or site.native, site.line


def scaled_to_fit(rows: list[Use], most_bytes: int) -> list[Use]:
    """Rows are estimates, and the kernel's or the allocator's figure is the truth."""
    whole = sum(row.bytes for row in rows)
    if whole <= max(most_bytes, 0):
        return rows
    return [_resized(row, row.bytes * most_bytes // whole) for row in rows]


def _resized(row: Use, size: int) -> Use:
    sites = (replace(it, bytes=size * (it.bytes or 0) // max(row.bytes, 1)) for it in row.sites)
    return replace(row, bytes=size, sites=tuple(sites))


def _joined(rows: list[Use], most_sites: int) -> Use:
    """Each line keeps the stack of its first site."""
    sites: dict[object, Site] = {}
    ceilings: dict[tuple[str, ...], int] = {}  # by process
    for row in rows:
        ceilings[row.processes] = max(ceilings.get(row.processes, 0), row.ceiling or 0)
        for site in row.sites:
            first = sites.get(line_of(site), replace(site, bytes=0))
            sites[line_of(site)] = replace(first, bytes=(first.bytes or 0) + (site.bytes or 0))
    return replace(
        rows[0],
        bytes=sum(row.bytes for row in rows),
        sites=tuple(sorted(sites.values(), key=lambda site: -(site.bytes or 0))[:most_sites]),
        processes=tuple(name for names in ceilings for name in names),
        ceiling=sum(ceilings.values()) or None,
        leaked=sum(row.leaked or 0 for row in rows) or None,
        pins=sum(row.pins or 0 for row in rows) or None,
    )


def _worth_listing(
    ranked: list[Use], used_bytes: int, most_uses: int, least_share: float
) -> list[Use]:
    """The large rows and those that pin much free memory. The small rows of a role become one."""
    pinned = sum(use.pins or 0 for use in ranked)
    least_bytes = least_share * (used_bytes - sum(use.bytes for use in ranked if use.kind))
    listed: list[Use] = []
    small = Counter[Role | None]()
    for use in ranked:
        rank = sum(not each.kind for each in listed)
        is_large = (rank < most_uses or use.kind) and use.bytes >= least_bytes
        if is_large or (use.pins or 0) > LEAST_SHARE * pinned:
            listed.append(use)
        else:
            small[use.role] += use.bytes
    smallest = {use.role: use for use in ranked}
    listed += [
        smallest[role] if smallest[role].bytes == size else Use(size, role)
        for role in smallest
        if role and (size := small[role])
    ]
    return sorted(listed, key=lambda use: -use.bytes)
