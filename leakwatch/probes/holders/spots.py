"""The few paths that matter after a walk, kept as names so that they can be followed again."""

from __future__ import annotations

import heapq
import re
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from leakwatch.probes.holders.buffers import graph_nodes, resident_bytes
from leakwatch.probes.holders.capacity import counted, owners_cap
from leakwatch.probes.holders.edges import attributes_of, named_children
from leakwatch.probes.holders.roots import Root, find_roots, resumable_name
from leakwatch.probes.holders.shapes import Shape, Shapes
from leakwatch.probes.holders.walk import LARGE_BYTES, Walk
from leakwatch.probes.tracer import Sample
from leakwatch.readings import Line

# How many nodes are named for their samples, for the native owners under them, for their length
# and for their buffers.
MOST_OF_EACH = 250
MOST_DEPTH = 40
MOST_BUFFERS_PER_PARENT = 64
_ATTRIBUTE_KEY = re.compile(r"\['([^\W\d]\w*)'\]")


@dataclass(eq=False)
class Spot:
    label: str  # empty for a root
    shape: Shape
    parent: Spot | None = None
    root: Root | None = None
    object_id: int = 0
    function: str = ""  # of a generator or coroutine, whose children are its locals
    children: list[Spot] = field(default_factory=list)
    shares: dict[Line, float] = field(default_factory=dict)  # samples in no named child
    hits: int = 0  # samples at or under it
    length: int | None = None  # entries; for a buffer, bytes; for a graph, nodes
    later_length: int | None = None
    cap: int | None = None
    is_graph: bool = False
    resident: int | None = None
    later_resident: int | None = None

    @property
    def grew(self) -> bool:
        return self.length is not None and (self.later_length or 0) > self.length

    def below(self) -> Iterator[Spot]:
        yield self
        for child in self.children:
            yield from child.below()

    def path(self) -> list[Spot]:
        return [*self.parent.path(), self] if self.parent else [self]


def name_spots(walk: Walk, samples: Mapping[int, Sample], into: list[Spot]) -> Iterator[None]:
    """Fills `into` with a tree of spots for each root that leads to something of interest."""
    hits = _count_upwards(walk, list(walk.hits.values()))
    yield
    owners = _count_upwards(walk, walk.owners)
    yield
    wanted = [node for _, node in heapq.nlargest(MOST_OF_EACH, walk.long)]
    wanted += sorted(walk.buffer_parents)[:MOST_OF_EACH]
    for counts in (hits, owners):
        several = [node for node, count in counts.items() if count > 1 or counts is hits]
        wanted += heapq.nsmallest(MOST_OF_EACH, several, key=lambda node: (-counts[node], node))
    children: dict[int, list[int]] = defaultdict(list)
    for node in sorted(_count_upwards(walk, wanted)):
        children[walk.parents[node]].append(node)

    namespaces, named = find_roots(), dict[int, Spot]()
    for node in children[-1]:
        root = walk.roots[node]
        if root in namespaces:
            spot = Spot("", walk.shapes.of(namespaces[root]), root=root)
            into.append(spot)
            yield from _Namer(walk, children, named).name_under(spot, node, namespaces[root], 0)
    for node, spot in named.items():
        spot.hits = max(spot.hits, hits.get(node, 0))
    for address, node in walk.hits.items():
        climbed = []
        while node >= 0 and node not in named:
            climbed.append(node)
            node = walk.parents[node]
        if node >= 0 and address in samples:
            spot, sample = named[node], samples[address]
            named.update(dict.fromkeys(climbed, spot))
            spot.shares[sample.line] = spot.shares.get(sample.line, 0.0) + sample.bytes


def _count_upwards(walk: Walk, nodes: list[int]) -> dict[int, int]:
    """For each of these nodes and their ancestors, how many of them lie at or under it."""
    counts: dict[int, int] = {}
    for node in nodes:
        above = node
        while above >= 0 and above not in counts:
            counts[above] = 0
            above = walk.parents[above]
        counts[node] += 1
    for node in sorted(counts, reverse=True):  # a child is always numbered after its parent
        if walk.parents[node] >= 0:
            counts[walk.parents[node]] += counts[node]
    return counts


@dataclass
class _Namer:
    walk: Walk
    children: Mapping[int, list[int]]
    named: dict[int, Spot]

    def name_under(self, spot: Spot, node: int, obj: Any, depth: int) -> Iterator[None]:
        walk = self.walk
        self.named[node] = spot
        pending, has_buffers = list(self.children.get(node, ())), node in walk.buffer_parents
        if depth > MOST_DEPTH or not (pending or has_buffers):
            return
        yield
        labelled = _labelled(spot, obj)
        by_id: dict[int, tuple[str, object]] = {}
        for label, child in labelled.items():
            by_id.setdefault(id(child), (label, child))
        for child_node in pending:
            if self._is_passage(child_node, obj, by_id):
                self.named[child_node] = spot
                pending += self.children.get(child_node, ())
                has_buffers |= child_node in walk.buffer_parents
                continue
            found = by_id.pop(walk.ids[child_node], None) or self._rebound(spot, child_node, by_id)
            if found:
                child_spot = _spot(spot, obj, *found, walk.shapes)
                yield from self.name_under(child_spot, child_node, found[1], depth + 1)
        for label, child in list(by_id.values()) if has_buffers else ():
            read = walk.shapes.of(child).buffer
            buffer = read and read(child)
            if len(spot.children) < MOST_BUFFERS_PER_PARENT and buffer:  # noqa: SIM102
                if buffer.has_graph or buffer.bytes >= LARGE_BYTES:
                    _spot(spot, obj, label, child, walk.shapes)
                    yield

    def _is_passage(self, node: int, parent: Any, by_id: Mapping[int, object]) -> bool:
        """An instance's dict and a closure's cells have no place in a path."""
        key, kind = self.walk.ids[node], self.walk.types[node]
        # Told by type, since the name may lead to a newer function by now.
        if type(parent) is types.FunctionType and kind in (id(tuple), id(types.CellType)):
            return key != id(parent.__defaults__)
        return key not in by_id and key == id(attributes_of(parent))

    def _rebound(
        self, parent: Spot, node: int, by_id: dict[int, tuple[str, object]]
    ) -> tuple[str, object] | None:
        """For a name given a new value since the walk: the only one with a new value of that type."""
        if parent.length is not None:
            return None
        alike = [
            key
            for key, (label, child) in by_id.items()
            if id(type(child)) == self.walk.types[node] and not label.startswith("<")
        ]
        if len(alike) > 1:  # the walk numbers an object's children one after another
            siblings = set(self.walk.ids[max(node - MOST_OF_EACH, 0) : node + MOST_OF_EACH])
            alike = [key for key in alike if key not in siblings]
        return by_id.pop(alike[0]) if len(alike) == 1 else None


def _labelled(spot: Spot, obj: Any) -> dict[str, object]:
    labelled = dict(named_children(obj))
    if spot.root or spot.label == ".__globals__":
        return {_ATTRIBUTE_KEY.sub(r".\1", label): child for label, child in labelled.items()}
    return labelled


def _spot(parent: Spot, owner: object, label: str, obj: Any, shapes: Shapes) -> Spot:
    spot = Spot(label, shapes.of(obj), parent, object_id=id(obj), function=resumable_name(obj))
    parent.children.append(spot)
    _measure(spot, obj)
    spot.length, spot.resident = spot.later_length, spot.later_resident
    if spot.shape.length and spot.cap is None and label.startswith(".") and not parent.root:
        spot.cap = owners_cap(owner, label[1:], spot.length or 0)
    return spot


def _measure(spot: Spot, obj: Any) -> None:
    if spot.label == ".__globals__":
        return
    if count := counted(obj, spot.shape):
        spot.later_length, spot.cap = count[0], count[1] or spot.cap
    elif spot.shape.buffer and (buffer := spot.shape.buffer(obj)):
        # The entries of a container of graphs are not measured one by one.
        spot.is_graph = buffer.has_graph and not _is_one_of_many(spot)
        spot.later_length = graph_nodes(obj) if spot.is_graph else buffer.bytes
        if buffer.bytes >= LARGE_BYTES and not buffer.on_device:
            spot.later_resident = resident_bytes(buffer.address, buffer.bytes)


def _is_one_of_many(spot: Spot) -> bool:
    return any((above.length or 0) > 16 for above in spot.path()[-3:-1])


def revisit(spots: list[Spot], shapes: Shapes) -> Iterator[tuple[Spot, Any]]:
    """Follows each path again, and yields the spots that are still there with their objects."""
    namespaces = find_roots()
    for spot in spots:
        if spot.root in namespaces:
            yield from _revisit(spot, namespaces[spot.root], shapes)


def _revisit(spot: Spot, obj: Any, shapes: Shapes) -> Iterator[tuple[Spot, Any]]:
    yield spot, obj
    labelled = _labelled(spot, obj) if spot.children else {}
    by_id = {id(child): child for child in labelled.values()}
    for child in spot.children:
        # An index may lead to another entry by now; a name is what the user means.
        by_place = child.label[0] == "<" or (
            child.label[1:-1].isdigit() and (spot.length or 0) > 16
        )
        found = by_id.get(child.object_id) if by_place else labelled.get(child.label)
        if found is not None and shapes.of(found).lineage == child.shape.lineage:
            yield from _revisit(child, found, shapes)


def measure_again(spots: list[Spot], shapes: Shapes) -> Iterator[None]:
    for spot, obj in revisit(spots, shapes):
        if not spot.root:
            _measure(spot, obj)
        yield
