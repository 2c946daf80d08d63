"""From a weighed copy of the heap to the largest holders, each with its lines."""

from __future__ import annotations

import re
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from leakwatch.analysis.heap import choice
from leakwatch.analysis.heap.device_roles import is_optimizer
from leakwatch.analysis.heap.keepers import OBJECT_HEAD_BYTES
from leakwatch.analysis.heap.path_nodes import PathNode
from leakwatch.analysis.heap.survey import garbage_in, owners_of_samples, survey_of
from leakwatch.analysis.heap.tree import NO_PARENT, HeapTree
from leakwatch.analysis.usage.details import ceiling_of, detail_of, pieces_of
from leakwatch.analysis.usage.division import holders_beneath
from leakwatch.model.flight import Record
from leakwatch.model.heap import HeapCopy, ObjectType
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
# An allocator other than malloc maps at least this much at once. Its line is only the first to use it.
LEAST_POOL_BYTES, POOL = 64 * MIB, "a pool that a library manages itself"
# A row's lines are left out unless they have allocated this share of it.
LEAST_EXPLAINED = 0.2
# What follows a name in a line that assigns to it, or calls a method such as `append`.
_STORING = r"(\s*(:[^=]+|[+|])?=(?!=)|\.\w+\()"


class RecordedBlock(NamedTuple):
    line: int  # an index of the record's lines
    size: int
    weight: float  # how many such blocks it stands for
    is_mapping: bool  # it is none of malloc's

    @property
    def bytes(self) -> float:
        return self.size * self.weight


# Takes the blocks whose keepers are wanted, with their sizes, and the nodes to leave out as keepers.
Weigh = Callable[[Mapping[int, int], Iterable[int]], NativeWeights]


class UsageSurvey:
    """`survey` has the paths to follow through the live heap, and `rows` reads what they led to."""

    def __init__(
        self,
        copy: HeapCopy,
        record: Record,
        blocks: Mapping[int, RecordedBlock],
        weigh: Weigh | None,
    ) -> None:
        self._tree = tree = HeapTree(copy, is_final=True, comes_later=_only_borrows)
        self._lines, self._older_bytes, self._blocks = record.lines, record.older_bytes, blocks
        self._claimed: set[int] = set()  # the blocks that are in a row
        # An array and the mapping beneath it have one address. The first has nearly all the pages.
        self._mapped = {
            address ^ (2**64 - 1): (tree.ranks[node], size)
            for address, node, size in reversed([*struct.iter_unpack("QQQ", copy.shared_buffers)])
        }
        self._owners = owners_of_samples(tree)
        self.native = self._weigh_native(weigh) if weigh else None
        weights = self._weights()
        self._garbage_bytes, self._nameless_bytes, self._library_bytes = (
            sum(weights[ranks.start : ranks.stop])
            for ranks in (garbage_in(tree), tree.unowned, range(tree.users_end, tree.named_end))
        )
        totals = tree.beneath(weights)
        frames = (tree.ranks[node] for node, root in copy.roots if root.is_local)
        self._library_bytes -= sum(totals[it] for it in frames if it >= tree.users_end)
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
        left_out = map(tree.nodes.__getitem__, chain(nameless, tree.stray_pointers))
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
        uses, mapped, paths = [], [], {}
        for name, nodes in self._holders(roots):
            size = round(sum(node.contents.bytes for node in nodes))
            paths[name] = choice.steps_of(nodes[0])
            inside = {address for node in nodes for address in node.samples()}
            use = Use(0, None, name, self._claim(inside, size, name), detail=detail_of(nodes))
            buffers = [
                MappedBuffer(at, self._mapped[at][1], replace(use, sites=()))
                for at in inside & self._mapped.keys()
            ]
            size -= sum(each.bytes for each in buffers)
            ceiling = None if buffers else ceiling_of(nodes)
            uses.append(replace(use, bytes=size, ceiling=ceiling, pieces=pieces_of(nodes)))
            mapped += buffers
        uses += [*self._kept_natively(), *self._lines_with_no_holder(unclaimed)]
        return HeapRows(
            [_with_sites_in_scale(use) for use in uses if use.bytes > 0],
            mapped,
            round(self._garbage_bytes),
            max(round(self._library_bytes), 0),
            self.native.free_bytes if self.native else None,
            paths,
        )

    def _holders(self, roots: Sequence[PathNode]) -> Iterator[tuple[str, list[PathNode]]]:
        """Moves the bytes of each out of the libraries', and those of the user's code into them."""
        tops = (it for root in roots for it in root.children)
        found = (it for top in tops for it in holders_beneath(top) if not _is_ours(it))
        for name, nodes in choice.by_name(found, choice.name_by_variable).items():
            size = sum(node.contents.bytes for node in nodes)
            is_listed = size >= LEAST_LIBRARY_BYTES or not all(map(_dates_from_import, nodes))
            for node in nodes:
                was_librarys = self._is_librarys(self.survey.ranks[node.step])
                self._library_bytes += node.contents.bytes * ((not is_listed) - was_librarys)
            if is_listed:
                yield name, nodes

    def _is_librarys(self, rank: int) -> bool:
        """Whether it was counted in `_library_bytes` at first."""
        *_, top = islice(self._tree.upwards(rank), MOST_DEPTH + 2)
        root = self._tree.roots.get(self._tree.nodes[top])
        is_in_their_frame = root and root.is_local and top >= self._tree.users_end
        return self._tree.users_end <= rank < self._tree.garbage_start and not is_in_their_frame

    def _kept_natively(self) -> Iterator[Use]:
        keepers = self.native.keepers if self.native else {}
        for library, size in self.native.by_library.items() if self.native else ():
            kept = [at for at, it in keepers.items() if it == library and at not in self._owners]
            yield from self._unless_imported(f"native memory that {library} keeps", size, kept)
        nameless = [at for at, rank in self._owners.items() if rank in self._tree.unowned]
        yield from self._unless_imported(NAMELESS, self._nameless_bytes, nameless)

    def _unless_imported(self, name: str, size: float, addresses: Sequence[int]) -> Iterator[Use]:
        """What no line has allocated came with an import, unless it may be older than the watch."""
        recorded = sum(self._blocks[at].bytes for at in addresses if at in self._blocks)
        later = size if size - recorded <= self._older_bytes else min(recorded, size)
        listed = round(later) if later >= LEAST_LIBRARY_BYTES else 0
        self._library_bytes += size - listed
        if listed:
            yield Use(listed, None, name, self._claim(addresses, listed))

    def _claim(self, addresses: Iterable[int], size: int, holder: str = "") -> tuple[Site, ...]:
        """Takes these blocks for a row of this size, and returns its lines.

        Small objects have no blocks of their own. Their line goes to a holder that it assigns or fills.
        """
        amounts = Counter[int]()
        for address in addresses:
            if block := self._blocks.get(address):
                self._claimed.add(address)
                amounts[block.line] += round(block.bytes)
        for number, line in enumerate(self._lines):
            if line.is_in_arenas and _is_stored_to(holder, line.site.source or ""):
                amounts[number] = line.resident_bytes
        if amounts.total() < LEAST_EXPLAINED * size:
            return ()
        return tuple(replace(self._lines[at].site, bytes=size) for at, size in amounts.items())

    def _lines_with_no_holder(self, unclaimed: Callable[[int, int], int]) -> Iterator[Use]:
        """Their holders are too small to name, or in a function that has returned since the copy."""
        tree, amounts = self._tree, Counter[tuple[int, str | None]]()
        keepers = self.native.keepers if self.native else {}
        for address, block in self._blocks.items():
            rank, line = self._owners.get(address), self._lines[block.line]
            size, holder = block.size * line.resident_bytes // max(line.allocated_bytes, 1), None
            is_weighed = address in keepers or not (rank is None or tree.type_at(rank).owns_native)
            if not is_weighed:
                if block.is_mapping and block.size == ARENA_BYTES and self.survey.is_whole:
                    continue  # what a whole copy has not found in one of Python's arenas is free
                size = unclaimed(address, block.size)
                is_pool = block.is_mapping and block.size >= max(LEAST_POOL_BYTES, 2 * size)
                holder = POOL if is_pool and rank is None else None
            elif address in self._claimed or (rank is not None and rank >= tree.garbage_start):
                continue
            elif rank is None or self._is_librarys(rank):
                self._library_bytes -= size * block.weight
            amounts[block.line, holder] += round(size * block.weight)
        for (number, holder), size in amounts.items():
            yield Use(size, None, holder, (replace(self._lines[number].site, bytes=size),))


def freed_since(record: Record, blocks: Iterable[RecordedBlock]) -> Iterator[Use]:
    """What each line had when the kernel's figures were read, and had freed by the time of the copy."""
    left = Counter[int]()
    for block in blocks:
        left[block.line] += round(block.bytes)
    for number, line in enumerate(record.lines):
        if (size := line.resident_bytes - left[number]) > 0 and not line.is_in_arenas:
            yield Use(size, sites=(replace(line.site, bytes=size),))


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


def _only_borrows(kind: ObjectType) -> bool:
    """A model's weights are also in its optimizer, and an object in any callback that is bound to it,
    often by a shorter path."""
    return is_optimizer(kind) or "builtins.method" in kind.lineage


def _dates_from_import(node: PathNode) -> bool:
    """As far as its path tells: it is code, or a library's module keeps it."""
    root = node.path()[0].root
    is_code = node.type.role in ("class", "module") or node.type.lineage == ("builtins.function",)
    return is_code or bool(root and root.owner == "library" and not root.is_local)


def _is_stored_to(holder: str, code: str) -> bool:
    names = re.findall(r"[A-Za-z_]\w*", holder.partition(" (local")[0].partition("[")[0])
    return bool(names and re.search(rf"\b{names[-1]}(\[.*\])?{_STORING}", code))


def _is_ours(node: PathNode) -> bool:
    return any((each.root or each.type).owner == "leakwatch" for each in node.path())


def _with_sites_in_scale(use: Use) -> Use:
    """A block counts whole when it is recorded, though few of its pages may have been written."""
    scale = min(use.bytes / max(sum(site.bytes or 0 for site in use.sites), 1), 1)
    sites = (replace(site, bytes=round(scale * (site.bytes or 0))) for site in use.sites)
    return replace(use, sites=tuple(sites))
