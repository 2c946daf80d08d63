"""The garbage in a heap's copy: what it is made of, and the cycle that keeps the most of it alive."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from leakwatch.analysis.heap.tree import MOST_GARBAGE, HeapTree
from leakwatch.libraries import GRAPH_BINARIES
from leakwatch.model.heap import Flag, ObjectType, Paths, Root, RootKind, Step

# A type counts as a part of the garbage from this many objects on.
SEVERAL = 5
# Of a long container, only this many entries are looked at.
MOST_REFERENTS = 1000
# The cycles above this many objects are found, and each search meets this many objects at most.
MOST_STARTS, MOST_MET = 24, 3000
# A longer cycle has no name that helps, and the paths' trees are walked by recursion.
LONGEST_CYCLE = 60


def describe_garbage(tree: HeapTree, ranks: range) -> tuple[tuple[str, ...], frozenset[str]]:
    """Its commonest types, and the modules and libraries whose native memory it holds."""
    copy, nodes = tree.copy, tree.nodes[ranks.start : ranks.stop]
    nodes = nodes[:: len(nodes) // MOST_GARBAGE + 1]
    counts = Counter(map(copy.types.__getitem__, nodes)).most_common()
    kinds = [(copy.object_types[number], count) for number, count in counts]
    names = dict.fromkeys(
        kind.name for kind, _ in kinds if kind.owner != "leakwatch" and kind.role != "value"
    )
    modules = {
        name.split(".")[-2]
        for kind, count in kinds
        if kind.owns_native and count >= SEVERAL
        for name in kind.lineage
    }
    graphs = sum(bool(copy.flags[node] & Flag.HAS_GRAPH.value) for node in nodes)
    return tuple(names)[:SEVERAL], frozenset(modules.union(GRAPH_BINARIES * (graphs >= SEVERAL)))


def find_cycles(tree: HeapTree, garbage: range, sampled: Iterable[int]) -> list[Paths]:
    """A few cycles of the commonest shape above the sampled ranks, each from its head round to it
    again, the oldest first. Native memory has no samples, so the objects that own some stand in."""
    garbage = garbage[:MOST_GARBAGE]
    starts = [rank for rank in sampled if rank in garbage] or [
        rank
        for rank in garbage
        if tree.type_at(rank).owns_native or Flag.HAS_GRAPH in tree.flags_at(rank)
    ]
    referrers = {
        child: rank
        for rank in (garbage if starts else ())
        for child in tree.referents(rank, MOST_REFERENTS)
        if child in garbage
    }
    by_shape: dict[tuple[ObjectType, ...], list[list[int]]] = defaultdict(list)
    for start in starts[:: len(starts) // MOST_STARTS + 1]:
        if loop := _loop_above(start, referrers):
            head = max(loop, key=lambda rank: _fitness_as_head(tree.type_at(rank)))
            if cycle := _shortest_cycle(tree, head, garbage):
                by_shape[tuple(map(tree.type_at, cycle))].append(cycle)
    commonest: list[list[int]] = max(by_shape.values(), key=len, default=[])
    return [_paths(tree, cycle) for cycle in sorted(commonest, reverse=True)[:SEVERAL]]


def _loop_above(rank: int, referrers: Mapping[int, int]) -> list[int]:
    """Only garbage refers to garbage, so going from each object to a referrer ends in a cycle."""
    met: dict[int, int] = {}
    while rank not in met:
        met[rank] = len(met)
        if rank not in referrers or len(met) > MOST_MET:
            return []
        rank = referrers[rank]
    return list(met)[met[rank] :]


def _fitness_as_head(kind: ObjectType) -> tuple[bool, bool, bool]:
    return kind.owner == "user", kind.is_instance, kind.role != "container"


def _shortest_cycle(tree: HeapTree, head: int, garbage: range) -> list[int]:
    ways, met = [[head]], {head}
    for way in ways:  # it grows meanwhile
        for child in tree.referents(way[-1], MOST_REFERENTS):
            if child == head:
                return [*way, head]
            has_room = len(met) < MOST_MET and len(way) < LONGEST_CYCLE
            if has_room and child in garbage and child not in met:
                met.add(child)
                ways.append([*way, child])
    return []


def _paths(tree: HeapTree, cycle: Sequence[int]) -> Paths:
    head = tree.type_at(cycle[0])
    root = Root(RootKind.GARBAGE, head.name, code_address=tree.address_at(cycle[0]))
    steps = [
        Step(at, tree.type_at(rank), tree.position_in(parent, rank), tree.address_at(rank))
        for at, (parent, rank) in enumerate(pairwise(cycle))
    ]
    return Paths([root], steps)
