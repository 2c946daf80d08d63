"""One path to each object of a heap's copy: the one that the user is most likely to recognise."""

from __future__ import annotations

import mmap
from array import array
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import Any

from leakwatch.analysis.heap import _graph
from leakwatch.model.heap import Flag, HeapCopy, ObjectType, Root, RootKind

NO_PARENT = 2**32 - 1
MOST_ENTRIES = 1000  # that are looked at in each container
MOST_GARBAGE = 100_000  # objects that are looked at one by one
_NOTHING = memoryview(array("I"))
_FLAGS = [Flag(number) for number in range(2 ** len(Flag))]
_FRAMES_FIRST = (RootKind.LOCALS, RootKind.MODULE, RootKind.GLOBALS, RootKind.TEMPORARIES)


class Level(IntEnum):
    """The order of the search. The path found first is followed again later, so it must last: the
    user's globals come first, and then each frame in turn, from the outermost."""

    USER = 0
    CAPPED = 1  # what is in a ring and in a leak at once belongs to the leak
    LIBRARY = 2
    LAST = 3
    # For a class, to which its module leads by a better path than its instances do.
    LAST_UNLESS_NAMED_BY_A_ROOT = 4


def _level_of_type(kind: ObjectType) -> Level:
    if kind.role == "module" or kind.owner == "leakwatch":
        return Level.LAST
    return Level.LAST_UNLESS_NAMED_BY_A_ROOT if kind.role == "class" else Level.USER


def _level_of_flags(flags: Flag) -> Level:
    if Flag.LIKE_LOCALS in flags:
        return Level.LIBRARY
    return Level.CAPPED if Flag.CAPPED in flags else Level.USER


def _level_of_root(root: Root, is_final: bool) -> Level:
    if root.owner == "leakwatch":
        return Level.LAST
    if is_final and root.kind is RootKind.TEMPORARIES:
        return Level.LIBRARY
    return Level.USER if root.is_local or root.owner == "user" else Level.LIBRARY


def _is_ctypes_pointer(kind: ObjectType) -> bool:
    return kind.lineage[:1] == ("ctypes.c_void_p",) or "_ctypes._Pointer" in kind.lineage


def zeros(count: int, code: Any = "I") -> memoryview[Any]:
    """In a mapping of its own, since malloc would keep the pages of so large an array."""
    return memoryview(mmap.mmap(-1, 4 * count + 4, mmap.MAP_PRIVATE)).cast(code)[:count]


class HeapTree:
    """A tree over the copy's nodes. A node's rank is its place in the order of reaching, so a parent
    always ranks before its children."""

    def __init__(
        self,
        copy: HeapCopy,
        is_final: bool = False,
        comes_later: Callable[[ObjectType], bool] | None = None,
    ) -> None:
        """`is_final` says that the paths are followed at once and never again. A variable of an inner
        frame is then preferred to an outer frame's nameless temporary, which would last longer.

        An object of a type that `comes_later` gets only what no other name leads to. The libraries'
        frames then come after the user's names, and before the libraries' modules: the list of
        threads, say, leads to all that a thread works on.
        """
        self.copy = copy
        self.roots = dict(copy.roots)
        count = len(copy.types)
        self.nodes, self.parents = zeros(count), zeros(count)  # by rank
        self.ranks = zeros(count)  # by node

        def level_of(root: Root) -> Level:
            is_late = comes_later and root.owner == "library"
            return Level.LIBRARY if is_late else _level_of_root(root, is_final)

        def place_of(root: Root) -> tuple[Level, int]:
            if comes_later and level_of(root) == Level.LIBRARY:
                return Level.LIBRARY, _FRAMES_FIRST.index(root.kind)
            return level_of(root), root.kind != RootKind.MODULE

        ordered = sorted(copy.roots, key=lambda it: place_of(it[1]))
        entries = array("I")
        for (node, root), (_, following) in zip(ordered, [*ordered[1:], *ordered[:1]], strict=True):
            together = root.kind == following.kind == RootKind.MODULE
            entries.extend([node, level_of(root), together])
        levels = (
            Level.LAST if comes_later and comes_later(it) else _level_of_type(it)
            for it in copy.object_types
        )
        _, self.users_end, libraries_end, self.named_end, self.garbage_start = _graph.trace(
            *(copy.first_edges, copy.targets, copy.references, copy.types, copy.flags),
            memoryview(array("I", levels)),
            memoryview(array("I", map(_level_of_flags, _FLAGS))),
            memoryview(entries),
            *(self.nodes, self.parents, self.ranks),
        )
        self.our_own = range(libraries_end, self.named_end)  # with the classes and modules
        self.unowned = range(self.named_end, self.garbage_start)  # alive, but under no name
        self.stray_pointers = self._find_stray_pointers()

    def _find_stray_pointers(self) -> frozenset[int]:
        """The ranks of ctypes' pointers in the garbage, but for those that are an object's handle.

        `ctypes.cast` leaves one in a cycle at each call. To collect it frees nothing, and what it
        pointed to has often been freed, and the address given to another block.
        """
        garbage = range(self.garbage_start, len(self.nodes))
        if len(garbage) > MOST_GARBAGE or not self.copy.is_whole:
            return frozenset()
        pointers = {rank for rank in garbage if _is_ctypes_pointer(self.type_at(rank))}
        if not pointers:
            return frozenset()
        owned = [it for it in garbage if it not in pointers and self.type_at(it).is_instance]
        met = set(owned)
        for rank in owned:  # it grows meanwhile
            new = {it for it in self.referents(rank, MOST_ENTRIES) if it in garbage} - met
            met |= new
            owned += [it for it in new if self.type_at(it).role == "container"]
        return frozenset(pointers - met)

    def type_at(self, rank: int) -> ObjectType:
        return self.copy.object_types[int(self.copy.types[self.nodes[rank]])]

    def address_at(self, rank: int) -> int:
        return int(self.copy.addresses[self.nodes[rank]]) % 2**48

    def flags_at(self, rank: int) -> Flag:
        return _FLAGS[int(self.copy.flags[self.nodes[rank]]) % len(_FLAGS)]

    def referents(self, rank: int, most: int) -> list[int]:
        """The ranks of the first few that it refers to, whether or not it is their parent."""
        node, first_edges = self.nodes[rank], self.copy.first_edges
        targets = self.copy.targets[first_edges[node] : first_edges[node + 1]]
        return [self.ranks[target] for target in targets[:most]]

    def within_containers(self, rank: int, depth: int = 2) -> list[int]:
        """What it refers to, itself or through so many containers, such as its `__dict__`."""
        found = newest = self.referents(rank, MOST_ENTRIES)
        for _ in range(depth):
            containers = (each for each in newest if self.type_at(each).role == "container")
            newest = [it for each in containers for it in self.referents(each, MOST_ENTRIES)]
            found = found + newest
        return found

    def position_in(self, referrer: int, rank: int) -> int:
        parent, first_edges = self.nodes[referrer], self.copy.first_edges
        start, end = first_edges[parent], first_edges[parent + 1]
        edge = start + _graph.find(self.copy.targets[start:end], self.nodes[rank])
        return int(self.copy.positions[edge])

    def upwards(self, rank: int) -> Iterator[int]:
        """This rank, its parent, and so on up to its root."""
        while rank != NO_PARENT:
            yield rank
            rank = self.parents[rank]

    def weights(
        self,
        of_type: Callable[[ObjectType], float] = lambda _: 0,
        of_flags: Callable[[Flag], float] = lambda _: 0,
        with_sizes: bool = False,
        of_nodes: memoryview[float] | None = None,
    ) -> memoryview[float]:
        """By rank."""
        totals, copy = zeros(len(self.nodes), "f"), self.copy
        for keys, table in (
            (copy.types, array("f", map(of_type, copy.object_types))),
            (copy.flags, array("f", map(of_flags, _FLAGS))),
        ):
            if any(table):
                _graph.weigh(self.nodes, keys, memoryview(table), totals)
        if with_sizes:
            _graph.weigh(self.nodes, _NOTHING, copy.sizes, totals)
        if of_nodes:
            _graph.weigh(self.nodes, _NOTHING, of_nodes, totals)
        return totals

    def beneath(self, weights: memoryview[float]) -> memoryview[float]:
        """Turns weights into each rank's own together with those of all beneath it."""
        _graph.add_upwards(self.parents, weights)
        return weights

    def kept_alive(self, weights: memoryview[float]) -> memoryview[float]:
        """Turns weights into each rank's own together with those of all that would die with it."""
        copy, dominators = self.copy, zeros(len(self.parents))[: self.garbage_start]
        dominators[:] = self.parents[: self.garbage_start]
        _graph.dominate(
            copy.first_edges, copy.targets, copy.types, self.nodes, self.ranks, dominators
        )
        _graph.add_upwards(dominators, weights)
        return weights

    def count_beneath(self, ranks: Iterable[int]) -> memoryview[float]:
        counts = zeros(len(self.nodes), "f")
        for rank in ranks:
            counts[rank] += 1
        return self.beneath(counts)

    def nearest_above(self, marked: list[int], ranks: Iterable[int]) -> list[int | None]:
        """For each rank, the index in `marked` of itself or its nearest ancestor there."""
        marks = zeros(len(self.nodes))
        for index, rank in enumerate(marked):
            marks[rank] = index + 1
        _graph.inherit(self.parents, marks)
        return [marks[rank] - 1 if marks[rank] else None for rank in ranks]

    def largest(self, values: memoryview[float], most: int, start: int, end: int) -> list[int]:
        """The ranks in a range with the largest values above 0, the earlier of equals first."""
        found = memoryview(array("I", [0]) * most)
        count = _graph.largest(_NOTHING, values[start:end], found)
        return [start + place for place in found[:count]]

    def longest(self, most: int, end: int) -> list[int]:
        found = memoryview(array("I", [0]) * most)
        count = _graph.largest(self.nodes[:end], self.copy.lengths, found) if end else 0
        return list(found[:count])
