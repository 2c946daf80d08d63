"""What takes a device's memory at a failure, in uses that add up to what was allocated."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from leakwatch.analysis.oom.device_parts import Part, total
from leakwatch.analysis.oom.uses import LEAST_SHARE, MOST_USES
from leakwatch.model.device_memory import Failure, Owners
from leakwatch.model.readings import Source
from leakwatch.report import Role, Site, Use

MOST_SITES = MOST_MODULES = 5


def pins_of(failure: Failure) -> Mapping[int, float]:
    """By block, its share of the free memory in its segment."""
    return {
        address: sum(segment.free_bytes) / len(segment.addresses)
        for segment in failure.segments
        for address in segment.addresses
    }


def uses_of(
    failure: Failure, parts: Iterable[Part], leaked: Collection[int], pins: Mapping[int, float]
) -> tuple[Use, ...]:
    """The largest first, and then the rest. No role is lost in the rest, however small."""
    groups: dict[object, list[Part]] = defaultdict(list)
    for part in parts:
        if part.role or part.holder:
            groups[part.role, part.holder].append(part)
        elif part.maker:
            groups[part.maker.source.line].append(part)
    uses = sorted(
        (_use(failure, these, leaked, pins) for these in groups.values()),
        key=lambda use: -use.bytes,
    )
    whole, pinned = failure.device.allocated_bytes, sum(pins.values())
    listed = [
        use
        for place, use in enumerate(uses)
        if (place < MOST_USES and use.bytes >= LEAST_SHARE * whole)
        or (use.pins or 0) > LEAST_SHARE * pinned
    ]
    small: Counter[Role | None] = Counter()
    for use in uses:
        small[use.role] += use.bytes * (use not in listed)
    alone = {use.role: use for use in uses}
    listed += [
        alone[role] if alone[role].bytes == size else Use(size, role)
        for role, size in small.items()
        if role and size
    ]
    listed.sort(key=lambda use: -use.bytes)
    return (*listed, Use(max(whole - sum(use.bytes for use in listed), 0)))


def _use(
    failure: Failure, parts: Sequence[Part], leaked: Collection[int], pins: Mapping[int, float]
) -> Use:
    owners, first = failure.owners or Owners(), parts[0]
    size, modules = total(parts), Counter[str]()
    for part in parts if first.role == "activations" else ():
        if part.maker and part.maker.module_address in owners.modules:
            modules[owners.modules[part.maker.module_address]] += part.bytes
    holder = owners.holders.get(first.holder or "")
    left_over = [part for part in parts if part.address in leaked]
    return Use(
        size,
        first.role,
        first.holder,
        _sites(failure, left_over or parts),
        ceiling=round(size / holder.filled)
        if holder and holder.filled and holder.filled < 1
        else None,
        modules=tuple(modules.most_common(MOST_MODULES)),
        leaked=total(left_over) or None,
        pins=round(sum(pins.get(part.address, 0) for part in parts)) or None,
    )


def _sites(failure: Failure, parts: Iterable[Part]) -> tuple[Site, ...]:
    """Each line has the stack of its largest source."""
    by_source = Counter[Source]()
    for part in parts:
        if part.maker and part.maker.source in failure.sites:
            by_source[part.maker.source] += part.bytes
    sites: dict[object, Site] = {}
    for source, size in by_source.most_common():
        site = failure.sites[source]
        known = sites.get((site.file, site.line), site)
        sites[site.file, site.line] = replace(known, bytes=(known.bytes or 0) + size)
    return tuple(sorted(sites.values(), key=lambda site: -(site.bytes or 0))[:MOST_SITES])
