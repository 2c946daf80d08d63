"""What a heap's copy has to tell: where the samples hang, and which few paths are worth following."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from leakwatch.analysis.heap.cycles import describe_garbage, find_cycles
from leakwatch.analysis.heap.tracing import NO_PARENT, Tracing
from leakwatch.model.heap import Contents, Flag, HeapCopy, ObjectType, Paths, Step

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


@dataclass(frozen=True)
class Survey:
    paths: Paths
    contents: list[Contents]  # one for each step
    reached: frozenset[int] = frozenset()  # the samples that some name leads to
    in_garbage: frozenset[int] = frozenset()  # those that only cycles hold
    garbage_types: tuple[str, ...] = ()
    garbage_extensions: frozenset[str] = field(default_factory=frozenset)
    is_whole: bool = False
    cycles: Sequence[Paths] = ()  # a few alike, since the collector may take one at any time


def survey_by_size(copy: HeapCopy) -> Survey:
    """The paths to what has the most bytes beneath it, whether or not that grows."""
    tracing = Tracing(copy)
    named = tracing.named_end
    reached = {at: rank for at, rank in _owners_of_samples(tracing).items() if rank < named}
    wanted = {
        *tracing.largest(tracing.beneath(_sizes(tracing)), MOST_OF_EACH, 0, named),
        *tracing.longest(MOST_EXAMPLES, tracing.users_end),  # their entries may have been left out
    }
    paths, step_ranks = paths_to(tracing, wanted)
    return Survey(paths, contents_at(tracing, step_ranks, reached), is_whole=copy.is_whole)


def _sizes(tracing: Tracing) -> memoryview[float]:
    return tracing.weights(lambda kind: kind.overhead_bytes, with_sizes=True)


def survey(copy: HeapCopy) -> Survey:
    tracing = Tracing(copy)
    owners = _owners_of_samples(tracing)
    reached = {address: rank for address, rank in owners.items() if rank < tracing.named_end}
    paths, step_ranks = paths_to(tracing, set(_worth_following(tracing, reached)))
    # In a part of the heap, what refers to an object may be missing, and nothing is known to be garbage.
    garbage = range(tracing.garbage_start, len(copy.types) if copy.is_whole else 0)
    contents, own = contents_at(tracing, step_ranks, reached), tracing.kept_alive(_sizes(tracing))
    for each, rank in zip(contents, step_ranks, strict=True):
        each.own_bytes = own[rank]
    return Survey(
        paths,
        contents,
        frozenset(reached),
        frozenset(address for address, rank in owners.items() if rank in garbage),
        *describe_garbage(tracing, garbage),
        is_whole=copy.is_whole,
        cycles=find_cycles(tracing, garbage, owners.values()),
    )


def lost_like(copy: HeapCopy, followed: Collection[int], samples: Collection[int]) -> set[int]:
    """Those of the followed blocks that nothing in Python holds, and that are like what the samples
    hang from. An object is in the copy only if the collector tracks it, or something leads to it."""
    tracing = Tracing(copy)
    owners, lost = _owners_of_samples(tracing), range(tracing.named_end, tracing.garbage_start)
    kinds = {
        tracing.type_at(above)
        for rank in map(owners.get, samples)
        if rank is not None and rank in lost
        for above in islice(tracing.upwards(rank), MOST_DEPTH)
    }
    are_in_copy = 2 * sum(address in owners for address in samples) > len(samples)
    return {
        address
        for address in followed
        if address in owners
        and owners[address] in lost
        and tracing.type_at(owners[address]) in kinds
    } | {address for address in followed if not (are_in_copy or address in owners)}


def paths_to(tracing: Tracing, wanted: set[int]) -> tuple[Paths, list[int]]:
    """The paths that lead to these ranks, and the rank of each of their steps."""
    ranks = _with_ancestors(tracing, wanted)
    root_ranks = [rank for rank in ranks if tracing.parents[rank] == NO_PARENT]
    step_ranks = [rank for rank in ranks if tracing.parents[rank] != NO_PARENT]
    index = {rank: at for at, rank in enumerate(root_ranks + step_ranks)}
    steps = [
        Step(
            index[tracing.parents[rank]],
            tracing.type_at(rank),
            tracing.position_in(tracing.parents[rank], rank),
            tracing.address_at(rank),
        )
        for rank in step_ranks
    ]
    return Paths([tracing.roots[tracing.nodes[rank]] for rank in root_ranks], steps), step_ranks


def _owners_of_samples(tracing: Tracing) -> dict[int, int]:
    """The rank of the object that each sampled block is or, failing that, of the first that owns it.
    A view points to the block too, and leaves it to its base."""
    owners: dict[int, int] = {}
    for hit in sorted(
        tracing.copy.hits, key=lambda hit: (hit.is_the_object, tracing.ranks[hit.node])
    ):
        rank = tracing.ranks[hit.node]
        kind, earlier = tracing.type_at(rank), owners.get(hit.address)
        may_own = kind.owns_native or kind.role in ("container", "buffer")
        if hit.is_the_object or (may_own and earlier in (None, tracing.parents[rank])):
            owners[hit.address] = rank
    return owners


def _native_owners(tracing: Tracing) -> memoryview[float]:
    return tracing.beneath(
        tracing.weights(
            lambda kind: kind.owns_native or kind.is_unsized,
            lambda flags: bool(flags & (Flag.HAS_GRAPH | Flag.ON_DEVICE)),
        )
    )


def _worth_following(tracing: Tracing, reached: Mapping[int, int]) -> Iterator[int]:
    users, named = tracing.users_end, tracing.named_end
    yield from tracing.largest(tracing.count_beneath(reached.values()), MOST_OF_EACH, 0, named)
    yield from (
        rank
        for rank in tracing.longest(MOST_OF_EACH, users)
        if tracing.copy.lengths[tracing.nodes[rank]] >= LONG
    )
    for flag in (Flag.LARGE_BUFFER, Flag.HAS_GRAPH):
        yield from _few_from_each_parent(tracing, tracing.weights(of_flags=flag.__and__))
    yield from _few_from_each_parent(tracing, tracing.weights(lambda kind: kind.is_opaque))
    owners = _native_owners(tracing)
    yield from (
        rank for rank in tracing.largest(owners, MOST_OF_EACH, 0, users) if owners[rank] > 1
    )
    del owners
    unsized = tracing.beneath(tracing.weights(lambda kind: kind.is_unsized))
    for rank in tracing.largest(unsized, MOST_EXAMPLES, 0, users):
        yield _descend(tracing, rank, unsized)


def _few_from_each_parent(tracing: Tracing, weights: memoryview[float]) -> Iterator[int]:
    """So that a list of a thousand buffers does not crowd out the one beside it."""
    taken: Counter[int] = Counter()
    for rank in tracing.largest(weights, 40 * MOST_OF_EACH, 0, tracing.users_end):
        taken[tracing.parents[rank]] += 1
        if len(taken) <= MOST_OF_EACH and taken[tracing.parents[rank]] <= 64:
            yield rank


def _descend(tracing: Tracing, rank: int, totals: memoryview[float]) -> int:
    """One of the objects beneath a rank that make up its total."""
    for _ in range(MOST_DEPTH):
        children = tracing.referents(rank, 200)
        found = [each for each in children if tracing.parents[each] == rank and totals[each]]
        if not found:
            break
        rank = found[0]
    return rank


def _with_ancestors(tracing: Tracing, wanted: set[int]) -> list[int]:
    paths = (list(islice(tracing.upwards(rank), MOST_DEPTH + 1)) for rank in wanted)
    return sorted({rank for path in paths if len(path) <= MOST_DEPTH for rank in path})


def contents_at(tracing: Tracing, ranks: list[int], reached: Mapping[int, int]) -> list[Contents]:
    def at_ranks(totals: memoryview[float]) -> list[float]:
        """Only these are kept, so that one array over the whole heap exists at a time."""
        return [totals[rank] for rank in ranks]

    weights, beneath = tracing.weights, tracing.beneath
    sizes = at_ranks(beneath(_sizes(tracing)))
    hits = at_ranks(tracing.count_beneath(reached.values()))
    unsized = at_ranks(beneath(weights(lambda kind: kind.is_unsized)))
    owners = at_ranks(_native_owners(tracing))
    on_device = at_ranks(beneath(weights(of_flags=Flag.ON_DEVICE.__and__)))
    graphs = tracing.largest(
        weights(of_flags=Flag.HAS_GRAPH.__and__), 40 * MOST_OF_EACH, 0, tracing.named_end
    )
    above_graphs = {
        rank for graph in graphs for rank in islice(tracing.upwards(graph), ENTRY_DEPTH + 1)
    }
    contents = []
    for at, rank in enumerate(ranks):
        entries = _entry_types(tracing, rank)
        contents.append(
            Contents(
                bytes=sizes[at],
                hits=round(hits[at]),
                entry_types=tuple(dict.fromkeys(name for each in entries for name in each.lineage)),
                unsized_arrays=round(unsized[at]),
                owns_native=bool(owners[at]) or any(each.owns_native for each in entries),
                has_graph=rank in above_graphs,
                on_device=bool(on_device[at]),
            )
        )
    for address, step in zip(reached, tracing.nearest_above(ranks, reached.values()), strict=True):
        if step is not None:
            contents[step].samples.append(address)
    return contents


def _entry_types(tracing: Tracing, rank: int) -> list[ObjectType]:
    """Of a few of its entries, and of what those refer to."""
    copy, path = tracing.copy, set(tracing.upwards(rank))
    entries = [each for each in tracing.referents(rank, MOST_ENTRIES) if each not in path]
    entries = [each for each in entries if tracing.type_at(each).role not in ("class", "module")]
    parts = (part for each in entries[::3] for part in tracing.referents(each, 4 * MOST_ENTRIES))
    numbers = {copy.types[tracing.nodes[each]] for each in (*entries, *parts) if each not in path}
    kinds = (copy.object_types[number] for number in sorted(numbers))
    return [kind for kind in kinds if kind.role not in ("class", "module")]
