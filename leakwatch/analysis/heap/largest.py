"""Which names hold the most memory, whether or not it grows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from leakwatch.analysis.heap import choice
from leakwatch.analysis.heap.holders import FILLED, MOST_HOLDERS
from leakwatch.analysis.heap.path_nodes import PathNode, all_nodes
from leakwatch.analysis.oom.account import NAMES
from leakwatch.model.flight import Holding
from leakwatch.model.heap import Survey

# If most of an object's bytes are in this many of its fields, those are named in its place.
FEW = 4
# A holder has a line if this share of the line's bytes is found in it.
LEAST_FOUND = 0.5


def largest_holders(
    roots: list[PathNode], samples: Mapping[int, tuple[str, float]]
) -> list[Holding]:
    """`samples` has the place and the bytes of each recorded block, by its address."""
    found = holders_by_size(it for it in roots if it.root and it.root.owner != "leakwatch")
    holdings = [_holding(name, nodes, samples) for name, nodes in choice.by_name(found).items()]
    return sorted(holdings, key=lambda it: -(it.ceiling_bytes or it.resident_bytes))[:MOST_HOLDERS]


def holders_by_size(roots: Iterable[PathNode], most_entries: int = FEW) -> Iterator[PathNode]:
    """The nodes whose bytes spread over more entries than these, or lie in one buffer."""
    tops = (child for root in roots for child in root.children)
    return (node for top in tops for node in _holders_beneath(top, most_entries))


def _holders_beneath(node: PathNode, most_entries: int) -> Iterator[PathNode]:
    if is_in_few_fields(node, most_entries):
        for child in node.children:
            yield from _holders_beneath(child, most_entries)
    else:
        yield node


def is_in_few_fields(node: PathNode, most_entries: int = FEW) -> bool:
    fields = [
        child
        for child in node.children
        if not choice.NUMBERED_KEY.fullmatch(child.label) or child.type.role == "other"
    ]
    fields = sorted(fields, key=lambda child: -child.contents.bytes)[:FEW]
    is_plain = node.cap is None and node.seen.buffer_bytes is None
    is_list = node.length is not None and any(
        choice.NUMBERED_KEY.fullmatch(it.label) for it in fields
    )
    in_few = sum(child.contents.bytes for child in fields[: most_entries if is_list else FEW])
    is_in_few = in_few > choice.DOMINANT * node.contents.bytes
    return is_plain and is_in_few and (not is_list or all(map(_has_fields, fields)))


def _has_fields(node: PathNode) -> bool:
    """As an env or a model in a list has, and an array does not."""
    return any(child.label.startswith(".") for child in node.children)


def _shares_and_places(
    inside: Collection[int], samples: Mapping[int, tuple[str, float]]
) -> tuple[dict[str, float], list[str]]:
    shares: dict[str, float] = defaultdict(float)
    recorded: dict[str, float] = defaultdict(float)
    for address, (place, amount) in samples.items():
        recorded[place] += amount
        if address in inside:
            shares[place] += amount
    places = [place for place, found in shares.items() if found >= LEAST_FOUND * recorded[place]]
    return dict(shares), places


def garbage_of(survey: Survey, samples: Mapping[int, tuple[str, float]]) -> Holding:
    size = round(survey.garbage_bytes)
    return Holding(NAMES["garbage"], size, None, *_shares_and_places(survey.in_garbage, samples))


def _holding(name: str, nodes: list[PathNode], samples: Mapping[int, tuple[str, float]]) -> Holding:
    inside = {address for node in nodes for address in node.samples()}
    size = sum(node.contents.bytes for node in nodes)
    unwritten = sum(
        (each.seen.buffer_bytes or 0) - (each.later_resident or 0)
        for each in all_nodes(nodes)
        if each.seen.on_device or each.later_resident is not None
    )
    resident = max(size - unwritten, 0)
    length, cap = sum(node.counted_length for node in nodes), sum(node.cap or 0 for node in nodes)
    ceiling = size * cap / length if 0 < length < cap else size
    return Holding(
        name,
        round(resident),
        round(ceiling) if resident < FILLED * ceiling else None,
        *_shares_and_places(inside, samples),
    )
