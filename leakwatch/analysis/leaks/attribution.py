"""Divides measured growth among its causes, so that the parts add up to the whole.

The hard part is turnover. A trace that starts mid-run sees a full ring buffer's new entries
allocated but not its old ones freed, so the buffer's line seems to grow although the total does
not.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.ownership import (
    binary_of,
    holders_of,
    is_garbage,
    may_pin_holes,
    sites_around,
)
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.model.readings import Blocks, CalledPackages, Holder, Inspection, Line
from leakwatch.report import COUNTED_KINDS, Kind, Site

# Two rates are of the same growth while they are within this factor. Lines that add up to more
# than that must include some turnover.
COVERED_WITHIN = 1.4
# A group of lines that grows this many times faster than the total is turnover.
IMPLAUSIBLE_TIMES_TOTAL = 2.5
# After turnover is dropped, the remaining lines must explain this share of the total.
LEAST_REMAINING_SHARE = 0.3
# Samples that reach this share of the total agree with it. The total is then used, being more exact.
AGREEMENT_SHARE = 0.85
MOST_SITES = 8


@dataclass(eq=False)
class _Group:
    """Lines that share a holder or, if they have none, share a kind and a native library."""

    kind: Kind
    holder: Holder | None
    rates: dict[Line, float] = field(default_factory=dict)
    other_holders: tuple[str, ...] = ()  # of the smaller groups that it has taken in

    @property
    def per_second(self) -> float:
        return sum(self.rates.values())


def attribute(suspect: Suspect, inspection: Inspection) -> list[Evidence]:
    if suspect.metric.kind == "garbage" and not any(
        is_garbage(line, inspection) for line in suspect.lines
    ):
        return [] if suspect.is_height else [_of_peaks(suspect, inspection)]
    if not suspect.lines:
        return [_without_lines(suspect, inspection)]
    measured = suspect.measured
    groups = _without_turnover(_groups(suspect, inspection), measured.per_second)
    groups = _merged(groups, inspection)
    if not groups:
        return []
    traced = sum(group.per_second for group in groups)
    do_agree = traced * (1 + suspect.noise) > AGREEMENT_SHARE * measured.per_second
    whole = traced if do_agree else measured.per_second
    least = suspect.metric.least(measured.seconds) / measured.seconds
    compilers = suspect.compiler_threads
    main, *others = sorted(groups, key=lambda it: (compilers.issuperset(it.rates), -it.per_second))
    kept = [main]
    for group in others:
        if compilers.issuperset(group.rates) or (
            group.per_second < least and group.kind == main.kind
        ):
            main.rates = group.rates | main.rates
            if group.holder and group.holder.grew and group.per_second > main.per_second / 10:
                main.other_holders += (group.holder.name,)
        elif group.per_second >= least:
            kept.append(group)
    return [_evidence(group, group.per_second / whole, suspect, inspection) for group in kept]


def _groups(suspect: Suspect, inspection: Inspection) -> list[_Group]:
    """Groups the lines by the holder of their memory. A line with no holder is its own group."""
    groups: dict[object, _Group] = {}
    own_kind = None if suspect.metric.kind == "unexplained" else suspect.metric.kind
    for line, rate in suspect.lines.items():
        holders = holders_of(line, suspect, inspection)
        for holder, share in holders:
            kind = own_kind or _kind_with_holder(line, holder, inspection)
            group = groups.setdefault(holder.name, _Group(kind, holder))
            group.rates[line] = rate * share
        if not holders:
            kind = own_kind or _kind_without_holder(line, inspection)
            groups[line] = _Group(kind, None, {line: rate})
    return list(groups.values())


def _kind_with_holder(line: Line, holder: Holder, inspection: Inspection) -> Kind:
    """What grows inside one native object is native memory. Python's containers retain."""
    blocks = inspection.blocks.get(line, Blocks())
    is_inside = holder.is_native_container and not holder.is_opaque
    return "native" if is_inside and blocks.native_bytes > blocks.object_bytes else "retained"


def _kind_without_holder(line: Line, inspection: Inspection) -> Kind:
    """Objects count as unowned only if the whole heap was searched for their holder."""
    blocks = inspection.blocks.get(line, Blocks())
    extension = binary_of(inspection.sites.get(line)).partition(".")[0]
    if is_garbage(line, inspection) or extension in inspection.garbage_extensions:
        return "garbage"
    if blocks.native_bytes > blocks.object_bytes:
        return "native"
    return "unowned" if inspection.complete and blocks.object_bytes else "retained"


def _without_turnover(groups: list[_Group], measured: float) -> list[_Group]:
    """Drops groups that are only turnover, until the rest add up to about the measured rate."""

    def excess(chosen: Iterable[_Group]) -> float:
        return sum(group.per_second for group in chosen) - measured

    def exceeds_total() -> bool:
        return excess(groups) > (COVERED_WITHIN - 1) * measured

    groups = [each for each in groups if not (each.holder and each.holder.filled == 1)]
    if exceeds_total():
        groups = [each for each in groups if not (each.holder and each.holder.grew is False)]
    proven = [each for each in groups if each.holder and each.holder.grew]
    if exceeds_total():
        groups = [
            g for g in groups if g in proven or g.per_second < IMPLAUSIBLE_TIMES_TOTAL * measured
        ]
    # A ring buffer with no known holder may remain. Drop the group that best matches the excess.
    while exceeds_total() and len(groups) > 1:
        over, doubtful = excess(groups), (each for each in groups if each not in proven)
        closest = min(doubtful, key=lambda group: abs(group.per_second - over), default=None)
        if closest is None or closest.per_second > 2 * over:
            break
        groups.remove(closest)
    return groups if excess(groups) >= (LEAST_REMAINING_SHARE - 1) * measured else []


def _merged(groups: list[_Group], inspection: Inspection) -> list[_Group]:
    merged: dict[object, _Group] = {}
    for group in groups:
        site = inspection.sites.get(next(iter(group.rates))) if group.kind == "native" else None
        key = group.holder.name if group.holder else (group.kind, binary_of(site))
        merged.setdefault(key, group).rates.update(group.rates)
    return list(merged.values())


def _evidence(group: _Group, share: float, suspect: Suspect, inspection: Inspection) -> Evidence:
    growth, holder = suspect.measured.part(share), group.holder
    # Entries that are made anew in each epoch are sampled anew, so their line never looks even.
    if suspect.is_total_clear and holder and holder.grew:
        growth = replace(growth, is_clear=True)
    ranked = sorted(group.rates, key=lambda line: -group.rates[line])
    shares = {line: group.rates[line] / group.per_second for line in ranked[:MOST_SITES]}
    in_bytes = group.kind not in COUNTED_KINDS
    sites = [
        replace(inspection.sites[line], bytes=int(growth.amount * part) if in_bytes else None)
        for line, part in shares.items()
        if line in inspection.sites and part > shares[ranked[0]] / 100
    ]
    beneath, touching = inspection.beneath.get(ranked[0], CalledPackages()), inspection.touching
    if touching and sites and not sites[0].file and touching.package in beneath.native:
        sites.insert(0, replace(touching.site, bytes=sites[0].bytes))
    return Evidence(
        group.kind,
        growth,
        frozenset(ranked),
        _with_a_python_line(sites, holder, inspection),
        frozenset().union(*(inspection.frames.get(line, ()) for line in ranked[:3])),
        holder,
        explains=min(group.per_second / suspect.measured.per_second, 1.0),
        other_holders=group.other_holders,
        is_height=suspect.is_height,
        is_compiler_thread=suspect.compiler_threads.issuperset(ranked),
        share=share,
        inspection=inspection,
        beneath=beneath,
    )


def _with_a_python_line(
    sites: list[Site], holder: Holder | None, inspection: Inspection
) -> tuple[Site, ...]:
    """Memory from a native thread has no Python line, so use the line that fills its holder."""
    if not (holder and sites and sites[0].file is None):
        return tuple(sites)
    around = (each for each in sites_around(holder, inspection) if each.file)
    first = replace(next(around, sites[0]), native=sites[0].native, bytes=sites[0].bytes)
    return first, *(
        each for each in sites[1:] if (each.file, each.line) != (first.file, first.line)
    )


def _of_peaks(suspect: Suspect, inspection: Inspection) -> Evidence:
    """Peaks that rise, and are no garbage. The line is the one that holds most at a peak."""
    sites = tuple(inspection.sites[line] for line in suspect.lines if line in inspection.sites)
    return Evidence("unexplained", suspect.measured, sites=sites, is_of_peaks=True)


def _without_lines(suspect: Suspect, inspection: Inspection) -> Evidence:
    kind, growth = suspect.metric.kind, suspect.measured
    explains = 0.0 if kind == "unexplained" else None
    evidence = Evidence(kind, growth, explains=explains, inspection=inspection)
    if sum(reserve.bytes for reserve in inspection.reserves) >= growth.amount / COVERED_WITHIN:
        return replace(evidence, reserves=inspection.reserves)
    # No line was traced, as for a library's private pool or an untraced device. Attribute the
    # growth to a growing container whose entries own that kind of memory.
    growing = [each for each in inspection.holders if each.grew]
    holder = None
    if kind == "gpu":
        on_device = (each for each in growing if each.on_device)
        holder = max(on_device, key=lambda each: each.deep_bytes or 0, default=None)
    elif kind == "allocator":
        pinning = (each for each in growing if may_pin_holes(each, inspection))
        holder = max(pinning, key=lambda each: each.entries_per_second or 0, default=None)
    elif kind == "filling":
        owners = (each for each in growing if each.owns_native and each.entries_per_second)
        holder = max(owners, key=lambda each: each.entries_per_second or 0, default=None)
    touching = inspection.touching if kind in ("filling", "unexplained") else None
    if touching:
        site = replace(touching.site, bytes=int(growth.amount))
        evidence = replace(evidence, sites=(site,), frames=frozenset(site.stack), explains=None)
    if holder:
        stores = holder.stored_at * (kind == "allocator")
        sites = evidence.sites or stores or tuple(sites_around(holder, inspection)[:3])
        return replace(evidence, holder=holder, sites=sites)
    return replace(evidence, room_bytes=suspect.room_bytes)
