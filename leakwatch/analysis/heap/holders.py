"""From the nodes and the samples to what the diagnosis needs: holders, buffers and each line's blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from leakwatch.analysis.heap import choice
from leakwatch.analysis.heap.path_nodes import PathNode, all_nodes
from leakwatch.model.readings import (
    Blocks,
    Holder,
    Keeper,
    KeeperKind,
    Line,
    Moment,
    PreallocatedBuffer,
    Sample,
)

MOST_HOLDERS = 16
# A buffer with more of its pages than this has nothing left to fill.
FILLED = 0.98


def lasting_samples(
    roots: list[PathNode], then: Mapping[int, Sample], now: Mapping[int, Sample]
) -> dict[int, Sample]:
    """Those that are still alive, and those beneath what has grown, which may have been replaced."""
    grown = (node for node in all_nodes(roots) if node.grew)
    replaced = {address for node in grown for address in node.samples()}
    return {
        address: sample
        for address, sample in then.items()
        if now.get(address) == sample or address in replaced
    }


def are_accounted_for(samples: Collection[tuple[Sample, bool]]) -> bool:
    """Whether names lead to a third of each line's objects. The rest are their inner parts.

    Each sample comes with whether a name leads to it.
    """
    balance: dict[Line, float] = defaultdict(float)
    for sample, is_reached in samples:
        if sample.is_object or sample.may_be_owned:
            balance[sample.line] += (2.0 if is_reached else -1.0) * sample.bytes
    total = sum(sample.bytes for sample, _ in samples)
    return all(amount > -total / 50 for amount in balance.values())


def blocks_by_line(
    samples: Mapping[int, Sample], in_garbage: Collection[int], keepers: Mapping[int, Keeper]
) -> dict[Line, Blocks]:
    sums: dict[Line, list[float]] = defaultdict(lambda: [0.0] * 5)
    compiled: dict[Line, float] = defaultdict(float)  # above zero if that is most of a line's bytes
    for sample in samples.values():
        compiled[sample.line] += sample.bytes if sample.is_from_compiler else -sample.bytes
    for address, sample in samples.items():
        sums[sample.line][0 if sample.is_object else 1] += sample.bytes
        # The cycles that a first call's compilation left say nothing about later calls.
        if address in in_garbage and (not sample.is_from_compiler or compiled[sample.line] > 0):
            sums[sample.line][2] += sample.bytes
        if keeper := keepers.get(address):
            sums[sample.line][3] += sample.bytes * (keeper.kind is KeeperKind.NOTHING)
            sums[sample.line][4] += sample.bytes * (keeper.kind is KeeperKind.VARIABLE)
    return {line: Blocks(*amounts) for line, amounts in sums.items()}


def find_holders(
    roots: list[PathNode], samples: Mapping[int, Sample], elapsed: Moment, conclusive: bool
) -> tuple[Holder, ...]:
    """`conclusive` says that the blamed lines have allocated between the two looks."""
    found = choice.by_name(node for root in roots for node in choice.holders(root, conclusive))
    ranked = sorted(found, key=lambda name: _importance(found[name]), reverse=True)[:MOST_HOLDERS]
    return tuple(holder_of(name, found[name], samples, elapsed, conclusive) for name in ranked)


def judged_by_age(found: Sequence[Holder], of_old: Sequence[Holder]) -> tuple[Holder, ...]:
    """Where two looks saw nothing grow, a holder may still be growing if it has earlier calls' blocks.
    A search stores each trial's model only as the trial ends, which may come after both looks.

    `of_old` are the same holders, with only the samples that have outlived a call.
    """
    keeping = {each.name for each in of_old if each.shares}
    lines = {line for each in of_old for line in each.shares}
    lines -= {line for each in found if each.grew for line in each.shares}
    return tuple(
        each
        if each.grew or lines.isdisjoint(each.shares)
        else replace(each, grew=None if each.name in keeping else False)
        for each in found
    )


def _importance(nodes: list[PathNode]) -> tuple[bool, int, int]:
    hits = sum(node.hits for node in nodes)
    may_grow = any(choice.grew(node) or node.type.is_opaque for node in nodes)
    return hits > 2 or may_grow, hits, max(s.later_length or 0 for s in nodes)


def holder_of(
    name: str,
    nodes: list[PathNode],
    samples: Mapping[int, Sample],
    elapsed: Moment,
    conclusive: bool,
) -> Holder:
    """`elapsed` is the time and the steps between the two looks."""
    main = max(nodes, key=lambda node: node.hits)
    shares: dict[Line, float] = defaultdict(float)
    for address in (address for node in nodes for address in node.samples()):
        if sample := samples.get(address):
            shares[sample.line] += sample.bytes
    length = sum(node.later_length or 0 for node in nodes)
    added = length - sum(node.length or 0 for node in nodes)
    grew = any(map(choice.grew, nodes))
    is_buffer = main.seen.buffer_bytes is not None and not main.is_graph
    has_entries = main.length is not None and not is_buffer
    counts = has_entries and added > 0
    within_cap = main.cap and (main.later_length or 0) <= main.cap
    holder = Holder(
        name=name,
        type="autograd graph" if main.is_graph else main.type.name,
        path=choice.steps_of(main),
        shares=dict(shares),
        length=length if has_entries else None,
        grew=grew or (False if conclusive and main.length is not None else None),
        entries_per_second=added / elapsed.seconds if counts and elapsed.seconds > 0 else None,
        entries_per_step=added / elapsed.step if counts and elapsed.step > 0 else None,
        deep_bytes=None if main.is_graph else round(sum(map(_bytes_now, nodes))),
        shared_bytes=round(sum(map(_shared_bytes_now, nodes))),
        filled=length / sum(node.cap or 0 for node in nodes) if within_cap else None,
        entry_types=main.contents.entry_types,
        owns_native=main.contents.owns_native,
        is_buffer=is_buffer,
        is_opaque=main.type.is_opaque,
        is_native_container=choice.is_native_container(main),
        steps=tuple(node.step for node in nodes),
        owner_modules=choice.modules_owning(main),
        is_chain=main.length is None and choice.starts_chain(main),
        is_library_local=choice.is_library_local(main),
        has_graph=main.contents.has_graph,
        on_device=main.contents.on_device or any(it.seen.on_device for it in all_nodes(nodes)),
    )
    if cache := choice.shell_cache_of(main):  # these nodes are only parts of some of its entries
        return Holder(
            cache.name,
            cache.type,
            (holder.path[0], (cache.name, cache.type)),
            holder.shares,
            entry_types=(*main.type.lineage, *holder.entry_types),
            owns_native=holder.owns_native,
            on_device=holder.on_device,
        )
    return holder


def _bytes_now(node: PathNode) -> float:
    """Its size in the copy, in proportion to its length since."""
    asked = [each.seen.buffer_bytes or 0 for each in node.below() if each.type.is_unsized]
    size = node.contents.bytes + node.contents.unsized_arrays * sum(asked) / max(len(asked), 1)
    length = node.counted_length
    return size * (node.later_length or 0) / length if length else size


def _shared_bytes_now(node: PathNode) -> float:
    contents = node.contents
    return _bytes_now(node) * (1 - contents.own_bytes / contents.bytes) if contents.bytes else 0


def find_reserves(roots: list[PathNode]) -> tuple[PreallocatedBuffer, ...]:
    """The buffers that are taking pages, gathered under the object that owns them."""
    owned: dict[PathNode, list[PathNode]] = defaultdict(list)
    for node in all_nodes(roots):
        if node.later_resident is not None and node.later_length:
            owners = [each for each in node.path()[-3:-1] if each.type.role == "other"]
            owned[owners[-1] if owners else node].append(node)

    def unfilled(node: PathNode) -> bool:
        return (node.later_resident or 0) < FILLED * (node.later_length or 0)

    def filling(node: PathNode) -> bool:
        return node.resident is not None and (node.later_resident or 0) > node.resident

    # Pages can be taken 2 MiB at a time, so that none is between two looks.
    test = filling if any(filling(s) for nodes in owned.values() for s in nodes) else unfilled
    reserves = []
    for owner, nodes in owned.items():
        if any(test(node) and node.later_resident for node in nodes):
            nodes = [node for node in nodes if unfilled(node) or filling(node)]
            named = owner if len(nodes) > 1 and owner.type.owner != "user" else nodes[0]
            reserves.append(
                PreallocatedBuffer(
                    choice.name_of(named),
                    named.type.name,
                    sum(node.later_length or 0 for node in nodes),
                    sum(node.later_resident or 0 for node in nodes),
                    choice.steps_of(named),
                    owner.type.lineage,
                )
            )
    return tuple(reserves)
