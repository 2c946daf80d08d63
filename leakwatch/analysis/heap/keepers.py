"""Lost, or kept? Which samples to ask a scan for pointers about, and what its answers mean."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from typing import TYPE_CHECKING

from leakwatch.model.readings import LEAST_LOST, Keeper, KeeperKind, Line, NativeHolder, Sample

if TYPE_CHECKING:  # it needs the extension
    from leakwatch.analysis.heap.tree import HeapTree

# Takes the blocks' sizes by address, the ints that may be handles, and the nodes to leave out as keepers.
Scan = Callable[[Mapping[int, int], Iterable[tuple[int, int]], Iterable[int]], Mapping[int, Keeper]]

# Enough of an object to tell a pointer to it from the collector's links, which point just before it.
OBJECT_HEAD_BYTES = 16
_MOST_DEPTH = 1000
_UNKNOWN = Keeper(KeeperKind.OTHER_MEMORY)


def find_keepers(
    tree: HeapTree, owners: Mapping[int, int], samples: Mapping[int, Sample], scan: Scan
) -> dict[int, Keeper]:
    """What keeps each sample that no Python reference leads to. `owners` has ranks by address.

    The program runs on during a scan, and may move the one pointer that leads to a whole structure.
    So a scan that cannot tell what keeps most of the blocks is repeated, and a block is lost only if
    another scan agrees. That one also looks past keepers with no name.
    """
    unheld = {
        at: it for at, it in samples.items() if at not in owners or owners[at] in tree.unowned
    }
    if not _is_worth_a_scan(samples, unheld):
        return {}
    pairs = zip(tree.copy.handles[::2], tree.copy.handles[1::2], strict=True)
    handles = [(value, node) for value, node in pairs if tree.ranks[node] not in tree.our_own]

    def ask(
        questions: Mapping[int, tuple[int, int]], left_out: Iterable[int] = ()
    ) -> dict[int, Keeper]:
        nodes = map(tree.nodes.__getitem__, chain(left_out, tree.stray_pointers))
        answers = scan(dict(questions.values()), handles, nodes) if questions else {}
        return {sample: answers[block] for sample, (block, _) in questions.items()}

    def question(address: int, rank: int | None) -> tuple[int, int]:
        """An object that has no name is kept by whatever keeps the topmost object above it."""
        if rank is None:
            return address, samples[address].size
        *_, top = islice(tree.upwards(rank), _MOST_DEPTH)
        return tree.address_at(top), OBJECT_HEAD_BYTES

    def rank_of(keeper: Keeper) -> int | None:
        return tree.ranks[keeper.node] if keeper.kind is KeeperKind.PYTHON_OBJECT else None

    def meaning(keeper: Keeper) -> Keeper:
        rank = rank_of(keeper)
        is_nameless = rank is not None and (rank in tree.unowned or rank in tree.our_own)
        return _UNKNOWN if is_nameless else keeper

    questions = {address: question(address, owners.get(address)) for address in unheld}
    first = ask(questions)
    if list(first.values()).count(_UNKNOWN) > len(first) / 2:
        first = ask(questions)
    doubted = {
        address: questions[address] if rank is None else question(address, rank)
        for address, keeper in first.items()
        for rank in [rank_of(keeper)]
        if (keeper.kind is KeeperKind.NOTHING if rank is None else rank in tree.unowned)
    }
    is_few = _bytes(samples[each] for each in doubted) < LEAST_LOST * _bytes(unheld.values())
    second = dict.fromkeys(doubted, _UNKNOWN) if is_few else ask(doubted, tree.unowned)
    return {address: meaning(keeper) for address, keeper in (first | second).items()}


def _bytes(samples: Iterable[Sample]) -> float:
    return sum(sample.bytes for sample in samples)


def _is_worth_a_scan(samples: Mapping[int, Sample], unheld: Mapping[int, Sample]) -> bool:
    """References explain a line if they lead to a third of it. The rest are its objects' inner parts."""
    balance: dict[Line, float] = defaultdict(float)
    for address, sample in samples.items():
        balance[sample.line] += sample.bytes * (1 if address in unheld else -2)
    unexplained = (sample for sample in unheld.values() if balance[sample.line] > 0)
    return _bytes(unexplained) > LEAST_LOST * _bytes(samples.values())


def native_holders(
    samples: Mapping[int, Sample], keepers: Mapping[int, Keeper], name_of: Callable[[int], str]
) -> dict[Line, NativeHolder]:
    """For each line, the native path that most of its kept bytes have. `name_of` names a variable."""
    by_line: dict[Line, list[tuple[Keeper, float]]] = defaultdict(list)
    for address, sample in samples.items():
        if (keeper := keepers.get(address)) and keeper.kind is not KeeperKind.NOTHING:
            by_line[sample.line].append((keeper, sample.bytes))
    return {line: _commonest_path(kept, name_of) for line, kept in by_line.items()}


def _commonest_path(
    kept: list[tuple[Keeper, float]], name_of: Callable[[int], str]
) -> NativeHolder:
    """A C++ object is on the path if it leads to half of the bytes, so entries are left out."""
    roots: Counter[Keeper] = Counter()
    objects: Counter[tuple[int, str]] = Counter()
    for keeper, size in kept:
        roots[keeper._replace(node=0, objects=())] += round(size)
        objects.update(dict.fromkeys(keeper.objects, round(size)))
    root, half = max(roots, key=roots.__getitem__), roots.total() / 2
    # An object is numbered after the one that leads to it.
    shared = sorted((each for each, size in objects.items() if size > half), reverse=True)
    classes = tuple(dict.fromkeys(name for _, name in shared))
    return NativeHolder(classes, name_of(root.variable) if root.variable else "", root.package)
