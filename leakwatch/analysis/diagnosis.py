"""From a suspect and an inspection of the heap to findings that balance the books."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from leakwatch.analysis import accounts
from leakwatch.analysis.attribution import Suspect
from leakwatch.analysis.causes import Evidence, describe
from leakwatch.analysis.trend import Rise
from leakwatch.readings import MIB, Blocks, Holding, Inspection, Line, Moment
from leakwatch.report import COUNTED_KINDS, Finding, HolderDetail, Kind, Site

# Holders have all of a line once this share of its samples is found in them. The rest is
# their entries' inner parts, which the copy cannot match.
LEAST_FOUND = 0.15
# Less garbage than this is what any line leaves between two collections.
LEAST_GARBAGE_BYTES = MIB // 2
# Lines that add up to this many times the measured rise include something that turns over.
OVERDRAWN = 1.35
# What rises this many times faster than the total is not what makes the total rise.
IMPLAUSIBLE = 2.5
FULL = 0.999
MOST_SITES = 8
# A framework's own rollout is no leak until it has outlasted a whole cycle, or this long.
ROLLOUT_SECONDS = 75.0
_ARRAY_MAKERS = re.compile("jax|tensorflow")
_ROLLOUT_TYPES = re.compile(r"(Single|Multi)AgentEpisode|EpisodeV2|AgentCollector|SampleBatch")


@dataclass(frozen=True)
class Diagnosis:
    finding: Finding
    rise: Rise
    lines: frozenset[Line] = frozenset()
    is_premature: bool = False  # only more time can tell


@dataclass(eq=False)
class _Group:
    kind: Kind
    holding: Holding | None
    rises: dict[Line, Rise] = field(default_factory=dict)

    @property
    def per_second(self) -> float:
        return sum(rise.per_second for rise in self.rises.values())

    @property
    def is_full(self) -> bool:
        return bool(self.holding and (self.holding.filled or 0) >= FULL)

    @property
    def is_level(self) -> bool:
        return self.is_full or bool(self.holding and self.holding.grew is False)


def diagnose(suspect: Suspect, inspection: Inspection) -> list[Diagnosis]:
    measured = suspect.measured
    groups = _joined(_balanced(_groups(suspect, inspection), measured), inspection)
    total = sum(group.per_second for group in groups)
    if not groups:
        return []
    # The measured total is exact and the samples are not, so where they agree the total is used.
    scale = measured.per_second / total if total > 0.85 * measured.per_second else 1.0
    # A group too small to stand alone counts as part of the largest.
    least = suspect.account.least(measured.seconds) / measured.seconds
    main, *others = sorted(groups, key=lambda group: -group.per_second)
    for group in others:
        if group.per_second < least and group.kind == main.kind:
            main.rises = group.rises | main.rises
    standing = [main, *(group for group in others if group.per_second >= least)]
    return [_diagnosis(group, suspect, inspection, scale) for group in standing]


def _may_be_rollout(holding: Holding | None, rise: Rise) -> bool:
    """A framework gathers a rollout, or an evaluation's outputs, and then lets it go."""
    if holding is None or holding.filled:
        return False
    names = (*holding.entry_types, *(kind for _, kind in holding.path))
    gathers = holding.is_library_local or any(map(_ROLLOUT_TYPES.search, names))
    return gathers and not outlasts_rollout(rise.start, rise.end)


def outlasts_rollout(start: Moment, end: Moment) -> bool:
    return end.cycle - start.cycle >= 2 or end.seconds - start.seconds >= ROLLOUT_SECONDS


def _groups(suspect: Suspect, inspection: Inspection) -> list[_Group]:
    """Lines gathered by what holds their memory. One with no holder stands alone."""
    groups: dict[object, _Group] = {}
    for line, rise in suspect.lines.items():
        holders = _holders(line, suspect, inspection)
        for holding, share in holders:
            kind = _kind(suspect.account, "retained")
            group = groups.setdefault(holding.name, _Group(kind, holding))
            group.rises[line] = rise.part(share)
        if not holders:
            kind = _kind(suspect.account, _kind_without_holder(line, inspection))
            if kind in COUNTED_KINDS or _has_survivors(line, rise, inspection):
                groups[line] = _Group(kind, None, {line: rise})
    return list(groups.values())


def _has_survivors(line: Line, rise: Rise, inspection: Inspection) -> bool:
    """False for a noisy line whose blocks were all replaced between two looks at the heap."""
    if rise.clean or not inspection.has_samples:
        return True
    blocks = inspection.blocks.get(line, Blocks())
    return blocks.bytes > rise.amount / 4


def _joined(groups: list[_Group], inspection: Inspection) -> list[_Group]:
    """Lines with no holder are one finding for each kind and native library."""
    joined: dict[object, _Group] = {}
    for group in groups:
        site = inspection.sites.get(next(iter(group.rises))) if group.kind == "native" else None
        library = ((site and site.native) or "").partition(":")[0]
        key = group.holding.name if group.holding else (group.kind, library)
        joined.setdefault(key, group).rises.update(group.rises)
    return list(joined.values())


def _kind(account: accounts.Account, of_memory: Kind) -> Kind:
    if account.kind in COUNTED_KINDS or account.kind == "shared":
        return account.kind
    return of_memory


def _holders(line: Line, suspect: Suspect, inspection: Inspection) -> list[tuple[Holding, float]]:
    blocks = inspection.blocks.get(line, Blocks())
    # Native memory cannot be matched to garbage, and goes with the line's objects.
    mostly_garbage = blocks.garbage_bytes > max(blocks.object_bytes / 2, LEAST_GARBAGE_BYTES)
    if mostly_garbage or blocks.garbage_bytes > LEAST_FOUND * blocks.bytes:
        return []
    claims = [each for each in inspection.holdings if _claims(each, line, suspect, inspection)]
    found = [each for each in inspection.holdings if each.shares.get(line)]
    growing = [holding for holding in found if holding.grew is not False and holding.filled != 1]
    weight = sum(holding.shares[line] for holding in found)
    cut_short = not inspection.complete and blocks.object_bytes > blocks.native_bytes
    if weight < LEAST_FOUND * blocks.bytes and not cut_short:
        found = growing = [
            each for each in growing if each.owns_native and _has_objects_of(each, line, inspection)
        ]
    if suspect.account.kind in COUNTED_KINDS:
        # Handles take few bytes, so it is chance which of their containers a sample is in.
        possible = [holding for holding in growing if holding.grew] + claims
        named = [holding for holding in possible if is_named_at(holding, line, inspection)]
        return [(holding, 1.0) for holding in (named or possible)[:1]]
    if chosen := growing or found:
        weight = sum(holding.shares[line] for holding in chosen)
        return [(holding, holding.shares[line] / weight) for holding in chosen]
    return (
        [(max(claims, key=lambda each: (each.has_graph, each.length or 0)), 1.0)] if claims else []
    )


def _claims(holding: Holding, line: Line, suspect: Suspect, inspection: Inspection) -> bool:
    """Whether a growing holder owns a line's memory although none of it was found there."""
    if not holding.grew:
        return False
    site = inspection.sites.get(line)
    if holding.has_graph and re.search("torch|c10", (site and site.native) or ""):
        return True
    mentioned = is_named_at(holding, line, inspection)
    blocks = inspection.blocks.get(line, Blocks())
    if holding.owns_native:
        shares_a_line = any(_has_objects_of(holding, each, inspection) for each in suspect.lines)
        return mentioned or shares_a_line or _holds_arrays_of(holding, site, blocks)
    if suspect.account.kind in COUNTED_KINDS and _is_of_a_package_called(holding, line, inspection):
        return mentioned
    if holding.filled and not inspection.has_samples:  # a cap gets the benefit of the doubt
        return mentioned or (holding.deep_bytes or 0) > accounts.HEAP.least_amount
    return mentioned and not blocks.native_bytes and (holding.is_buffer or not blocks.object_bytes)


def _has_objects_of(holding: Holding, line: Line, inspection: Inspection) -> bool:
    """A stray one among the many that a line keeps does not show where its native memory is."""
    objects = inspection.blocks.get(line, Blocks()).object_bytes
    return holding.shares.get(line, 0) > LEAST_FOUND * objects


def _is_of_a_package_called(holding: Holding, line: Line, inspection: Inspection) -> bool:
    """Whether the type of its entries comes from a package that is on the line's stacks."""
    packages = {name.partition(".")[0] for name in holding.entry_types}
    frames = inspection.frames.get(line, ())
    return any(packages.intersection(re.split(r"[/\\]", frame.file)) for frame in frames)


def _holds_arrays_of(holding: Holding, site: Site | None, blocks: Blocks) -> bool:
    """JAX and TensorFlow allocate their arrays on threads of their own, at no address of ours."""
    library = ((site and site.native) or "").partition(":")[0]
    makers = {match[0] for name in holding.entry_types if (match := _ARRAY_MAKERS.match(name))}
    is_large = (holding.deep_bytes or 0) > blocks.native_bytes / 2
    return is_large and any(maker in library for maker in makers)


def sites_around(holding: Holding, inspection: Inspection) -> list[Site]:
    """For memory with no line: the lines whose small objects are in its holder, or that name it."""
    lines = sorted(holding.shares, key=holding.shares.__getitem__, reverse=True)
    lines += [line for line in inspection.sites if is_named_at(holding, line, inspection)]
    return [inspection.sites[line] for line in dict.fromkeys(lines) if line in inspection.sites]


def is_named_at(holding: Holding, line: Line, inspection: Inspection) -> bool:
    names = re.findall(r"[A-Za-z_]\w*", holding.name.partition(" (local")[0].partition("[")[0])
    return bool(names and re.search(rf"\b{names[-1]}\b", inspection.context.get(line, "")))


def _kind_without_holder(line: Line, inspection: Inspection) -> Kind:
    blocks = inspection.blocks.get(line, Blocks())
    site = inspection.sites.get(line)
    extension = ((site and site.native) or "").partition(".")[0]
    if blocks.garbage_bytes or (extension and extension in inspection.garbage_extensions):
        return "garbage"
    if blocks.native_bytes > blocks.object_bytes:
        return "native"
    return "unowned" if inspection.complete and blocks.object_bytes else "retained"


def _balanced(groups: list[_Group], measured: Rise) -> list[_Group]:
    """Drops what only turns over: a trace never saw a full ring's old entries allocated."""

    def overdrawn(chosen: Iterable[_Group]) -> bool:
        return sum(group.per_second for group in chosen) > OVERDRAWN * measured.per_second

    groups = [group for group in groups if not group.is_full]
    if overdrawn(groups):
        groups = [group for group in groups if not group.is_level]
    proven = [group for group in groups if group.holding and group.holding.grew]
    if overdrawn(groups):
        groups = [
            group
            for group in groups
            if group in proven or group.per_second < IMPLAUSIBLE * measured.per_second
        ]
    # What is left may still hold a ring with no known holder: take what best fits the total.
    while overdrawn(groups) and len(groups) > 1:
        excess = sum(group.per_second for group in groups) - measured.per_second
        doubtful = [group for group in groups if group not in proven]
        closest = min(doubtful, key=lambda group: abs(group.per_second - excess), default=None)
        if closest is None or abs(closest.per_second - excess) > excess:
            break
        groups.remove(closest)
    explained = sum(group.per_second for group in groups) / measured.per_second
    return groups if explained >= 0.3 else []


def _diagnosis(group: _Group, suspect: Suspect, inspection: Inspection, scale: float) -> Diagnosis:
    measured, holding = suspect.measured, group.holding
    ranked = sorted(group.rises, key=lambda line: -group.rises[line].per_second)
    share = group.per_second / measured.per_second
    rise = measured.part(share * scale)
    if scale == 1.0 and all(each.per_step for each in group.rises.values()):
        rise = replace(rise, per_step=sum(each.per_step or 0 for each in group.rises.values()))
    sites = _sites(ranked, group, rise.amount, inspection)
    if holding and sites and sites[0].file is None:
        around = (each for each in sites_around(holding, inspection) if each.file)
        first = replace(next(around, sites[0]), native=sites[0].native, bytes=sites[0].bytes)
        sites = (first, *(s for s in sites[1:] if (s.file, s.line) != (first.file, first.line)))
    finding = Finding(
        verdict="leak",
        kind=group.kind,
        per_second=rise.per_second,
        per_step=rise.per_step,
        size=int(rise.amount),
        explains=min(share, 1.0),
        sites=sites,
    )
    if holding:
        finding = held_by(finding, holding)
    if holding and holding.filled and group.kind == "retained":
        size = holding.deep_bytes or 0
        if holding.owns_native and holding.entries_per_second and holding.length:
            size = max(size, int(rise.per_second / holding.entries_per_second * holding.length))
        ceiling = int(size / holding.filled)
        finding = replace(finding, verdict="bounded", kind="filling", size=size, ceiling=ceiling)
    frames = frozenset().union(*(inspection.frames.get(line, ()) for line in ranked[:3]))
    finding = describe(Evidence(finding, holding, frames, inspection))
    return Diagnosis(finding, rise, frozenset(ranked), _may_be_rollout(holding, rise))


def _sites(
    ranked: list[Line], group: _Group, amount: float, inspection: Inspection
) -> tuple[Site, ...]:
    shares = {line: group.rises[line].per_second / group.per_second for line in ranked[:MOST_SITES]}
    in_bytes = group.kind not in COUNTED_KINDS
    return tuple(
        replace(inspection.sites[line], bytes=int(amount * share) if in_bytes else None)
        for line, share in shares.items()
        if line in inspection.sites and share > 0.01
    )


def held_by(finding: Finding, holding: Holding) -> Finding:
    detail = HolderDetail(
        type=holding.type,
        length=holding.length,
        entries_per_step=holding.entries_per_step,
        entries_per_second=holding.entries_per_second,
        bytes=holding.deep_bytes,
        path=holding.path,
    )
    return replace(finding, holder=holding.name, holder_detail=detail)
