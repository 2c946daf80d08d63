"""What a heap's copy has to tell: where the samples hang, and which few paths are worth following."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from leakwatch.analysis.heap.cycles import describe_garbage, find_cycles
from leakwatch.analysis.heap.keepers import Scan, find_keepers
from leakwatch.analysis.heap.tree import NO_PARENT, HeapTree
from leakwatch.model.heap import Contents, Flag, HeapCopy, ObjectType, Paths, Step, Survey
from leakwatch.model.readings import KeeperKind, Sample

# How many paths are followed for their samples, for the native owners beneath them, for their
# length and for their buffers.
MOST_OF_EACH = 250
MOST_DEPTH = 60
# Containers this long are measured again even if no sample is in them.
LONG = 8
# For this many containers of arrays whose size the copy lacks, one array is asked for its size.
MOST_EXAMPLES = 32
# How far below a holder an object still counts as one of its entries, and how many are looked at.
ENTRY_DEPTH = 4
MOST_ENTRIES = 12


def survey_of(
    tree: HeapTree,
    wanted: set[int],
    owners: Mapping[int, int],
    sizes: memoryview[float] | None = None,
) -> Survey:
    """The paths to the wanted ranks. `owners` has the rank that owns each block that is sought, by
    its address. `sizes` are the bytes beneath each rank, if not those on the host."""
    reached = {address: rank for address, rank in owners.items() if rank < tree.named_end}
    paths, ranks = paths_to(tree, wanted)
    contents = contents_at(tree, ranks, reached, sizes)
    return Survey(paths, contents, ranks, tree.copy.is_whole, frozenset(reached))


def survey_by_size(copy: HeapCopy) -> Survey:
    """The paths to what has the most bytes beneath it, whether or not that grows."""
    tree = HeapTree(copy)
    wanted = {
        *tree.largest(tree.beneath(_sizes(tree)), MOST_OF_EACH, 0, tree.named_end),
        *tree.longest(MOST_EXAMPLES, tree.users_end),  # their entries may have been left out
    }
    owners = owners_of_samples(tree)
    return _with_garbage(survey_of(tree, wanted, owners), tree, owners)


def garbage_in(tree: HeapTree) -> range:
    """In a part of the heap, what refers to an object may be missing, and nothing is known to be garbage."""
    return range(tree.garbage_start, len(tree.nodes) if tree.copy.is_whole else 0)


def _with_garbage(found: Survey, tree: HeapTree, owners: Mapping[int, int]) -> Survey:
    garbage = garbage_in(tree)
    return replace(
        found,
        in_garbage=frozenset(address for address, rank in owners.items() if rank in garbage),
        garbage_share=len(garbage) / max(tree.garbage_start, 1),
        garbage_bytes=sum(_sizes(tree)[garbage.start : garbage.stop]),
    )


def survey(
    copy: HeapCopy, samples: Mapping[int, Sample] | None = None, scan: Scan | None = None
) -> Survey:
    """The paths to the samples and to whatever else may grow, and the garbage. A `scan` is asked
    about those of `samples` that no name leads to."""
    tree = HeapTree(copy)
    owners = owners_of_samples(tree)
    keepers = find_keepers(tree, owners, samples or {}, scan) if scan else {}
    natively = {
        address: tree.ranks[keeper.node]
        for address, keeper in keepers.items()
        if keeper.kind is KeeperKind.PYTHON_OBJECT
    }
    owners |= natively
    found = survey_of(tree, set(_worth_following(tree, owners.values())), owners)
    own, native_hits = tree.kept_alive(_sizes(tree)), tree.count_beneath(natively.values())
    for contents, rank in zip(found.contents, found.ranks, strict=True):
        contents.own_bytes, contents.native_hits = own[rank], round(native_hits[rank])
        contents.owns_native |= 2 * contents.native_hits > contents.hits
    del own, native_hits
    garbage = garbage_in(tree)
    types, extensions = describe_garbage(tree, garbage)
    return replace(
        _with_garbage(found, tree, owners),
        keepers=keepers,
        garbage_types=types,
        garbage_extensions=extensions,
        cycles=find_cycles(tree, garbage, owners.values()),
    )


def _sizes(tree: HeapTree) -> memoryview[float]:
    return tree.weights(lambda kind: kind.overhead_bytes, with_sizes=True)


def lost_like(copy: HeapCopy, followed: Collection[int], samples: Collection[int]) -> set[int]:
    """The followed blocks that nothing in Python holds, and whose type is that of the samples' lost
    owners. An object is in the copy only if the collector tracks it, or something leads to it."""
    tree = HeapTree(copy)
    owners, lost = owners_of_samples(tree), tree.unowned
    kinds = {
        tree.type_at(above)
        for rank in map(owners.get, samples)
        if rank is not None and rank in lost
        for above in islice(tree.upwards(rank), MOST_DEPTH)
    }
    are_in_copy = 2 * sum(address in owners for address in samples) > len(samples)
    return {
        address
        for address in followed
        if address in owners and owners[address] in lost and tree.type_at(owners[address]) in kinds
    } | {address for address in followed if not (are_in_copy or address in owners)}


def paths_to(tree: HeapTree, wanted: set[int]) -> tuple[Paths, list[int]]:
    """The paths that lead to these ranks, and the rank of each of their steps."""
    ranks = _with_ancestors(tree, wanted)
    root_ranks = [rank for rank in ranks if tree.parents[rank] == NO_PARENT]
    step_ranks = [rank for rank in ranks if tree.parents[rank] != NO_PARENT]
    index = {rank: at for at, rank in enumerate(root_ranks + step_ranks)}
    steps = [
        Step(
            index[tree.parents[rank]],
            tree.type_at(rank),
            tree.position_in(tree.parents[rank], rank),
            tree.address_at(rank),
        )
        for rank in step_ranks
    ]
    return Paths([tree.roots[tree.nodes[rank]] for rank in root_ranks], steps), step_ranks


def owners_of_samples(tree: HeapTree) -> dict[int, int]:
    """The rank of the object that each sampled block is or, failing that, of the first that owns it.
    A view points to the block too, and leaves it to its base."""
    owners: dict[int, int] = {}
    for hit in sorted(tree.copy.hits, key=lambda hit: (hit.is_the_object, tree.ranks[hit.node])):
        rank = tree.ranks[hit.node]
        kind, earlier = tree.type_at(rank), owners.get(hit.address)
        may_own = kind.owns_native or kind.role in ("container", "buffer")
        may_own &= rank not in tree.stray_pointers
        if hit.is_the_object or (may_own and earlier in (None, tree.parents[rank])):
            owners[hit.address] = rank
    return owners


def _native_owners(tree: HeapTree) -> memoryview[float]:
    return tree.beneath(
        tree.weights(
            lambda kind: kind.owns_native or kind.is_unsized,
            lambda flags: bool(flags & (Flag.HAS_GRAPH | Flag.ON_DEVICE)),
        )
    )


def _worth_following(tree: HeapTree, sampled: Iterable[int]) -> Iterator[int]:
    users, named = tree.users_end, tree.named_end
    yield from tree.largest(
        tree.count_beneath(it for it in sampled if it < named), MOST_OF_EACH, 0, named
    )
    yield from (
        rank
        for rank in tree.longest(MOST_OF_EACH, users)
        if tree.copy.lengths[tree.nodes[rank]] >= LONG
    )
    for flag in (Flag.LARGE_BUFFER, Flag.HAS_GRAPH):
        yield from _few_from_each_parent(tree, tree.weights(of_flags=flag.__and__))
    yield from _few_from_each_parent(tree, tree.weights(lambda kind: kind.is_opaque))
    owners = _native_owners(tree)
    yield from (rank for rank in tree.largest(owners, MOST_OF_EACH, 0, users) if owners[rank] > 1)
    del owners
    unsized = tree.beneath(tree.weights(lambda kind: kind.is_unsized))
    for rank in tree.largest(unsized, MOST_EXAMPLES, 0, users):
        yield _descend(tree, rank, unsized)


def _few_from_each_parent(tree: HeapTree, weights: memoryview[float]) -> Iterator[int]:
    """So that a list of a thousand buffers does not crowd out the one beside it."""
    taken: Counter[int] = Counter()
    for rank in tree.largest(weights, 40 * MOST_OF_EACH, 0, tree.users_end):
        taken[tree.parents[rank]] += 1
        if len(taken) <= MOST_OF_EACH and taken[tree.parents[rank]] <= 64:
            yield rank


def _descend(tree: HeapTree, rank: int, totals: memoryview[float]) -> int:
    """One of the objects beneath a rank that make up its total."""
    for _ in range(MOST_DEPTH):
        children = tree.referents(rank, 200)
        found = [each for each in children if tree.parents[each] == rank and totals[each]]
        if not found:
            break
        rank = found[0]
    return rank


def _with_ancestors(tree: HeapTree, wanted: set[int]) -> list[int]:
    paths = (list(islice(tree.upwards(rank), MOST_DEPTH + 1)) for rank in wanted)
    return sorted({rank for path in paths if len(path) <= MOST_DEPTH for rank in path})


def contents_at(
    tree: HeapTree,
    ranks: list[int],
    reached: Mapping[int, int],
    sizes: memoryview[float] | None = None,
) -> list[Contents]:
    def at_ranks(totals: memoryview[float]) -> list[float]:
        """Only these are kept, so that one array over the whole heap exists at a time."""
        return [totals[rank] for rank in ranks]

    weights, beneath = tree.weights, tree.beneath
    amounts = at_ranks(beneath(_sizes(tree)) if sizes is None else sizes)
    hits = at_ranks(tree.count_beneath(reached.values()))
    unsized = at_ranks(beneath(weights(lambda kind: kind.is_unsized)))
    owners = at_ranks(_native_owners(tree))
    on_device = at_ranks(beneath(weights(of_flags=Flag.ON_DEVICE.__and__)))
    graphs = tree.largest(
        weights(of_flags=Flag.HAS_GRAPH.__and__), 40 * MOST_OF_EACH, 0, tree.named_end
    )
    above_graphs = {
        rank for graph in graphs for rank in islice(tree.upwards(graph), ENTRY_DEPTH + 1)
    }
    contents = []
    for at, rank in enumerate(ranks):
        entries = _entry_types(tree, rank)
        contents.append(
            Contents(
                bytes=amounts[at],
                length=int(tree.copy.lengths[tree.nodes[rank]]),
                hits=round(hits[at]),
                entry_types=tuple(dict.fromkeys(name for each in entries for name in each.lineage)),
                unsized_arrays=round(unsized[at]),
                owns_native=bool(owners[at]) or any(each.owns_native for each in entries),
                has_graph=rank in above_graphs,
                on_device=bool(on_device[at]),
            )
        )
    for address, step in zip(reached, tree.nearest_above(ranks, reached.values()), strict=True):
        if step is not None:
            contents[step].samples.append(address)
    return contents


def _entry_types(tree: HeapTree, rank: int) -> list[ObjectType]:
    """Of a few of its entries, and of what those refer to."""
    copy, path = tree.copy, set(tree.upwards(rank))
    entries = [each for each in tree.referents(rank, MOST_ENTRIES) if each not in path]
    entries = [each for each in entries if tree.type_at(each).role not in ("class", "module")]
    parts = (part for each in entries[::3] for part in tree.referents(each, 4 * MOST_ENTRIES))
    numbers = {copy.types[tree.nodes[each]] for each in (*entries, *parts) if each not in path}
    kinds = (copy.object_types[number] for number in sorted(numbers))
    return [kind for kind in kinds if kind.role not in ("class", "module")]
