"""What takes a device's memory at a failure: each block's role and holder, and the uses that they make."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from leakwatch.analysis.uses import LEAST_SHARE, MOST_USES
from leakwatch.device_memory import Failure, Maker, Owned, Owners
from leakwatch.libraries import LOADER_FILES, MODELS
from leakwatch.libraries.library import is_within
from leakwatch.readings import Source
from leakwatch.report import Frame, Role, Site, Use

MOST_SITES = MOST_MODULES = 5
# An optimizer from elsewhere allocates within this many frames of the wrapper that its step gets.
OPTIMIZER_DEPTH = 4
WORKSPACE = "cuBLAS's workspace"


class Part(NamedTuple):
    """One block, with all that is known of it."""

    address: int
    bytes: int
    role: Role | None
    holder: str | None
    maker: Maker | None = None  # None if it is older than the watch
    turn: int | None = None
    is_left_over: bool = False  # an earlier turn left it, as others did theirs


def passes_through(maker: Maker | None, files: Sequence[str]) -> bool:
    return maker is not None and is_within(maker.stack, files)


def is_updating(stack: Sequence[Frame]) -> bool:
    """Whether this is an optimizer's own work. It may also run a whole pass, through a closure."""
    return is_within(stack[:OPTIMIZER_DEPTH], MODELS.optimizer_files)


def parts_of(failure: Failure) -> list[Part]:
    owners, blocks = failure.owners, failure.blocks
    recurring = _recurring_makers(failure)
    now = failure.book.turn if failure.book else 0
    in_passes = {
        maker: _is_of_a_pass(maker, owners) for maker in {block.maker for block in blocks.values()}
    }
    parts = []
    for address in blocks.keys() | (owners.blocks if owners else ()):
        block, owned = blocks.get(address), owners.blocks.get(address) if owners else None
        size = block.bytes if block else owned.bytes if owned else 0
        role, holder = _role_and_holder(size, owned, block is not None and in_passes[block.maker])
        part = Part(address, size, role, holder)
        if block:
            is_left_over = block.maker in recurring and block.turn < now
            part = part._replace(maker=block.maker, turn=block.turn, is_left_over=is_left_over)
        parts.append(part)
    unseen = failure.device.allocated_bytes - sum(part.bytes for part in parts)
    if (
        not failure.book
        and owners
        and unseen > 0
        and any(each.has_graph for each in owners.blocks.values())
    ):
        parts.append(
            Part(0, unseen, "activations", None)
        )  # what autograd has saved, for the most part
    return _with_graph_holder(parts, owners or Owners())


def _is_of_a_pass(maker: Maker, owners: Owners | None) -> bool:
    """Whether a block of its that no name leads to was saved or made by a forward or backward pass."""
    if owners is None or passes_through(maker, LOADER_FILES) or is_updating(maker.stack):
        return False
    keeps_its_own = is_within(maker.stack[:1], MODELS.buffer_files)
    return bool(maker.stack) and not keeps_its_own


def _role_and_holder(
    size: int, owned: Owned | None, is_of_a_pass: bool
) -> tuple[Role | None, str | None]:
    if owned:
        return "activations" if owned.has_graph and not owned.role else owned.role, owned.holder
    if size in MODELS.workspace_sizes:
        return None, WORKSPACE
    return "activations" if is_of_a_pass else None, None


def _recurring_makers(failure: Failure) -> set[Maker]:
    """Those with live blocks of several turns, one of which has outlasted a whole later turn."""
    turns: dict[Maker, set[int]] = defaultdict(set)
    for block in failure.blocks.values():
        turns[block.maker].add(block.turn)
    now = failure.book.turn if failure.book else 0
    return {maker for maker, made in turns.items() if len(made) > 1 and min(made) < now - 1}


def _repeating_makers(parts: Iterable[Part]) -> dict[Maker, bool]:
    """Of the activations, each with whether it has blocks of several turns or several calls."""
    made: dict[Maker, list[Part]] = defaultdict(list)
    for part in parts:
        if part.role == "activations" and part.maker:
            made[part.maker].append(part)

    def repeats(own: list[Part]) -> bool:
        """One operation may make two blocks of a size, as dropout does its result and its mask."""
        sizes = sorted(part.bytes for part in own)
        return any(part.is_left_over for part in own) or (
            len(own) > 2 and 4 * sizes[-3] > sizes[-1]
        )

    return {maker: repeats(own) for maker, own in made.items()}


def has_many_passes(parts: Sequence[Part]) -> bool:
    """One pass repeats a line too, in a loop over its layers, but not most lines in each module."""
    makers = _repeating_makers(parts)
    is_in_a_module = any(maker.module_address for maker, repeats in makers.items() if repeats)
    return is_in_a_module and 2 * sum(makers.values()) >= len(makers)


def _with_graph_holder(parts: list[Part], owners: Owners) -> list[Part]:
    """One pass's activations belong to the pass, and those of many to whatever keeps their graphs."""
    makers, are_many = _repeating_makers(parts), has_many_passes(parts)

    def holder(part: Part) -> str | None:
        kept_in = owners.holders.get(part.holder or "")
        if not (part.is_left_over or (are_many and part.maker and makers[part.maker])):
            return (
                part.holder
                if kept_in and kept_in.length and part.bytes * 2 < (kept_in.deep_bytes or 0)
                else None
            )
        return part.holder if kept_in and kept_in.length else owners.graph_holder

    return [it._replace(holder=holder(it)) if it.role == "activations" else it for it in parts]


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
    size, modules = sum(part.bytes for part in parts), Counter[str]()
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
        leaked=sum(part.bytes for part in left_over) or None,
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
