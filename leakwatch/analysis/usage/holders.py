"""From a weighed copy of the heap to the largest holders, each with its lines."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from leakwatch.analysis.heap import choice
from leakwatch.analysis.heap.device_roles import is_module, is_optimizer
from leakwatch.analysis.heap.keepers import OBJECT_HEAD_BYTES
from leakwatch.analysis.heap.largest import holders_by_size
from leakwatch.analysis.heap.path_nodes import PathNode
from leakwatch.analysis.heap.survey import garbage_in, owners_of_samples, survey_of
from leakwatch.analysis.heap.tree import NO_PARENT, HeapTree
from leakwatch.analysis.leaks.ownership import is_named_in
from leakwatch.analysis.usage.details import ceiling_of, detail_of, pieces_of
from leakwatch.model.flight import RecordedLine
from leakwatch.model.heap import HeapCopy
from leakwatch.model.readings import MIB
from leakwatch.model.usage import HeapRows, MappedBuffer, NativeWeights
from leakwatch.report import Site, Use

# Paths are followed to this many of the heaviest objects, and to a few more beneath each root.
MOST_PATHS, MOST_CANDIDATES, MOST_CHILDREN, MOST_DEPTH = 500, 20_000, 24, 24
# An object with less than this share of the heap is not worth a path.
LEAST_SHARE = 0.0005
# What a library keeps for itself counts among the imports, unless it is as large as this.
LEAST_LIBRARY_BYTES = 16 * MIB
ARENA_BYTES = MIB  # of Python's allocator, since 3.10
NAMELESS = "Python objects that only native code refers to"


class RecordedBlock(NamedTuple):
    line: int  # an index of the record's lines
    size: int
    weight: float  # how many such blocks it stands for
    is_mapping: bool  # it is none of malloc's


# Takes the blocks whose keepers are wanted, with their sizes, and the nodes to leave out as keepers.
Weigh = Callable[[Mapping[int, int], Iterable[int]], NativeWeights]


class UsageSurvey:
    """`survey` has the paths to follow through the live heap, and `rows` reads what they led to."""

    def __init__(
        self,
        copy: HeapCopy,
        lines: Sequence[RecordedLine],
        blocks: Mapping[int, RecordedBlock],
        weigh: Weigh | None,
    ) -> None:
        # A model's weights are also in its optimizer, often by a shorter path.
        self._tree = tree = HeapTree(copy, is_final=True, comes_later=is_optimizer)
        self._lines, self._blocks = lines, blocks
        # An array and the mapping beneath it have one address. The first has nearly all the pages.
        self._mapped = {
            address ^ (2**64 - 1): (tree.ranks[node], size)
            for address, node, size in reversed([*struct.iter_unpack("QQQ", copy.shared_buffers)])
        }
        self._owners = owners_of_samples(tree)
        self.native = self._weigh_native(weigh) if weigh else None
        weights = self._weights()
        self._garbage_bytes, self._nameless_bytes, self._library_bytes = (
            round(sum(weights[ranks.start : ranks.stop]))
            for ranks in (garbage_in(tree), tree.unowned, range(tree.users_end, tree.named_end))
        )
        totals = tree.beneath(weights)
        frames = (tree.ranks[node] for node, root in copy.roots if root.is_local)
        self._library_bytes -= round(sum(totals[it] for it in frames if it >= tree.users_end))
        owners = self._owners | {address: rank for address, (rank, _) in self._mapped.items()}
        self.survey = survey_of(tree, _heaviest(tree, totals), owners, totals)
        del weights, totals
        alone = tree.kept_alive(self._weights())
        for contents, rank in zip(self.survey.contents, self.survey.ranks, strict=True):
            contents.own_bytes = alone[rank]

    def _weigh_native(self, weigh: Weigh) -> NativeWeights:
        """An object that has no name, as a gradient has none, goes to the one whose native code keeps it."""
        tree, nameless = self._tree, self._tree.unowned
        totals = tree.beneath(tree.weights(with_sizes=True))
        heavy = tree.largest(totals, MOST_CANDIDATES, nameless.start, nameless.stop)
        tops = {tree.address_at(it): it for it in heavy if tree.parents[it] == NO_PARENT}
        blocks = {at: it.size for at, it in self._blocks.items() if not it.is_mapping}
        left_out = tree.nodes[nameless.start : nameless.stop]
        native = weigh(dict.fromkeys(tops, OBJECT_HEAD_BYTES) | blocks, left_out)
        keepers = {at: tree.ranks[it] for at, it in native.keepers.items() if isinstance(it, int)}
        adopted = {rank: keepers[at] for at, rank in tops.items() if at in keepers}
        for rank, keeper in adopted.items():
            native.by_node[tree.nodes[keeper]] += totals[rank]
            native.by_node[tree.nodes[rank]] -= totals[rank]
        self._owners = keepers | {at: adopted.get(it, it) for at, it in self._owners.items()}
        return native

    def _weights(self) -> memoryview[float]:
        if self.native is None:
            return self._tree.weights(lambda kind: kind.overhead_bytes, with_sizes=True)
        return self._tree.weights(with_sizes=True, of_nodes=self.native.by_node)

    def rows(self, roots: Sequence[PathNode], unclaimed: Callable[[int, int], int]) -> HeapRows:
        """`unclaimed` gives the bytes of a block that lie in pages which no object has been given."""
        found = holders_by_size(
            (it for it in roots if it.root and it.root.owner != "leakwatch"), is_whole=_is_whole
        )
        uses, mapped, library_bytes = [], [], self._library_bytes
        named: set[int] = set()  # the blocks that are in a row
        for name, nodes in choice.by_name(found, choice.name_by_variable).items():
            size = round(sum(node.contents.bytes for node in nodes))
            ranks = [self.survey.ranks[node.step] for node in nodes]
            if min(ranks) >= self._tree.users_end:
                is_local = self._is_in_a_frame(ranks[0])
                if (size < LEAST_LIBRARY_BYTES and not is_local) or _is_ours(nodes[0]):
                    continue
                library_bytes -= size * (not is_local)
            inside = {address for node in nodes for address in node.samples()}
            named |= inside
            use = Use(0, None, name, self._sites(inside, name), detail=detail_of(nodes))
            buffers = [
                MappedBuffer(at, self._mapped[at][1], replace(use, sites=()))
                for at in inside & self._mapped.keys()
            ]
            size -= sum(each.bytes for each in buffers)
            ceiling = None if buffers else ceiling_of(nodes)
            uses.append(replace(use, bytes=size, ceiling=ceiling, pieces=pieces_of(nodes)))
            mapped += buffers
        for library, size in self.native.by_library.items() if self.native else ():
            if size >= LEAST_LIBRARY_BYTES:
                uses.append(self._kept_by(library, size))
            else:
                library_bytes += size
        nameless = [at for at, rank in self._owners.items() if rank in self._tree.unowned]
        if self._nameless_bytes >= LEAST_LIBRARY_BYTES:
            uses.append(Use(self._nameless_bytes, None, NAMELESS, self._sites(nameless)))
        else:
            library_bytes += self._nameless_bytes
        uses += self._lines_with_no_holder(named, unclaimed)
        return HeapRows(
            [_with_sites_in_scale(use) for use in uses if use.bytes > 0],
            mapped,
            self._garbage_bytes,
            max(library_bytes, 0),
            self.native.free_bytes if self.native else None,
        )

    def _kept_by(self, library: str, size: int) -> Use:
        assert self.native
        kept = [
            at
            for at, keeper in self.native.keepers.items()
            if keeper == library and at not in self._owners
        ]
        return Use(size, None, f"native memory that {library} keeps", self._sites(kept))

    def _sites(self, addresses: Iterable[int], holder: str = "") -> tuple[Site, ...]:
        """Small objects have no blocks of their own. Their lines go to a holder that their code names."""
        amounts = Counter[int]()
        for block in filter(None, map(self._blocks.get, addresses)):
            amounts[block.line] += round(block.size * block.weight)
        for number, line in enumerate(self._lines):
            if line.is_in_arenas and is_named_in(holder, line.site.source or ""):
                amounts[number] = line.resident_bytes
        return tuple(replace(self._lines[at].site, bytes=size) for at, size in amounts.items())

    def _lines_with_no_holder(
        self, named: Container[int], unclaimed: Callable[[int, int], int]
    ) -> Iterator[Use]:
        tree, amounts = self._tree, Counter[int]()
        keepers = self.native.keepers if self.native else {}
        for address, block in self._blocks.items():
            rank, line = self._owners.get(address), self._lines[block.line]
            if rank is not None and address not in named and self._is_in_a_frame(rank):
                # Its function has returned since the copy, as those within a step soon do.
                size = block.size * line.resident_bytes // max(line.allocated_bytes, 1)
            elif address in keepers or (rank is not None and not tree.type_at(rank).owns_native):
                continue
            elif block.is_mapping and block.size == ARENA_BYTES and self.survey.is_whole:
                continue  # what a whole copy has not found in one of Python's arenas is free
            else:
                size = unclaimed(address, block.size)
            amounts[block.line] += round(size * block.weight)
        for number, size in amounts.items():
            yield Use(size, sites=(replace(self._lines[number].site, bytes=size),))

    def _is_in_a_frame(self, rank: int) -> bool:
        *_, top = islice(self._tree.upwards(rank), MOST_DEPTH)
        root = self._tree.roots.get(self._tree.nodes[top])
        return root is not None and root.is_local


def _heaviest(tree: HeapTree, totals: memoryview[float]) -> set[int]:
    """So that neither a long list nor a long chain crowds out what lies beside it."""
    roots = [rank for rank in map(tree.ranks.__getitem__, tree.roots) if rank < tree.named_end]
    least = LEAST_SHARE * sum(totals[rank] for rank in roots if tree.parents[rank] == NO_PARENT)
    heavy = [rank for rank in roots if totals[rank] >= least]
    candidates = {it for rank in heavy for it in tree.within_containers(rank, depth=0)}
    candidates |= {*tree.largest(totals, MOST_CANDIDATES, 0, tree.named_end)}
    children: Counter[int] = Counter()
    wanted = set(heavy)
    # A parent is at least as heavy as its child, and ranks before it.
    for rank in sorted(candidates, key=lambda rank: (-totals[rank], rank)):
        parent = tree.parents[rank]
        if totals[rank] < least or len(wanted) >= MOST_PATHS + len(heavy):
            break
        is_deep = next(islice(tree.upwards(rank), MOST_DEPTH, None), None) is not None
        is_beside_many = children[parent] >= MOST_CHILDREN and parent not in heavy
        if parent in wanted and not (is_deep or is_beside_many):
            wanted.add(rank)
            children[parent] += 1
    return {rank for rank in wanted if tree.parents[rank] != NO_PARENT}


def _is_whole(node: PathNode) -> bool:
    """Whether the names within it would mean less to the user than its own."""
    largest = max(node.children, key=lambda child: child.contents.bytes, default=None)
    if largest is None or is_module(node.type):
        return True
    is_librarys = node.type.is_instance and node.type.owner == "library"
    is_private = is_librarys and largest.label.startswith("._")
    is_chain = node.type.is_instance and largest.type == node.type
    return is_private or is_chain or (largest.label.startswith("<") and node.type.is_instance)


def _is_ours(node: PathNode) -> bool:
    return any(each.type.owner == "leakwatch" for each in node.path())


def _with_sites_in_scale(use: Use) -> Use:
    """A block counts whole when it is recorded, though few of its pages may have been written."""
    scale = min(use.bytes / max(sum(site.bytes or 0 for site in use.sites), 1), 1)
    sites = (replace(site, bytes=round(scale * (site.bytes or 0))) for site in use.sites)
    return replace(use, sites=tuple(sites))
