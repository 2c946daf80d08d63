"""Which names hold the most memory, whether or not it grows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from leakwatch.analysis.heap import choice
from leakwatch.analysis.heap.holders import FILLED, MOST_HOLDERS, NUMBERED_KEY
from leakwatch.analysis.heap.path_nodes import PathNode
from leakwatch.model.flight import Holding

# What has most of its bytes in this many of its fields is given by those fields.
FEW = 4
# A holder has a line if this share of the line's bytes is found in it.
LEAST_FOUND = 0.5


def largest_holders(
    roots: list[PathNode], samples: Mapping[int, tuple[str, float]]
) -> list[Holding]:
    """`samples` has the place and the bytes of each recorded block, by its address."""
    alike: dict[str, list[PathNode]] = defaultdict(list)
    named = (
        it for root in roots if root.root and root.root.owner != "leakwatch" for it in root.children
    )
    for node in (node for each in named for node in holders_beneath(each)):
        alike[NUMBERED_KEY.sub("[*]", choice.name_of(node))].append(node)
    holdings = [_holding(name, nodes, samples) for name, nodes in alike.items()]
    return sorted(holdings, key=lambda it: -(it.ceiling_bytes or it.resident_bytes))[:MOST_HOLDERS]


def holders_beneath(node: PathNode, most_entries: int = FEW) -> Iterator[PathNode]:
    """Where the bytes fan out into more entries than these, or lie in one buffer."""
    fields = [
        child
        for child in node.children
        if not NUMBERED_KEY.fullmatch(child.label) or child.type.role == "other"
    ]
    fields = sorted(fields, key=lambda child: -child.contents.bytes)[:FEW]
    is_plain = node.cap is None and node.seen.buffer_bytes is None
    is_list = node.length is not None and any(NUMBERED_KEY.fullmatch(it.label) for it in fields)
    in_few = sum(child.contents.bytes for child in fields[: most_entries if is_list else FEW])
    is_in_few = in_few > choice.DOMINANT * node.contents.bytes
    if is_plain and is_in_few and (not is_list or all(map(_has_fields, fields))):
        for child in node.children:
            yield from holders_beneath(child, most_entries)
    else:
        yield node


def _has_fields(node: PathNode) -> bool:
    """As an env or a model in a list has, and an array does not."""
    return any(child.label.startswith(".") for child in node.children)


def _holding(name: str, nodes: list[PathNode], samples: Mapping[int, tuple[str, float]]) -> Holding:
    beneath = [below for node in nodes for below in node.below()]
    shares: dict[str, float] = defaultdict(float)
    recorded: dict[str, float] = defaultdict(float)
    for place, amount in samples.values():
        recorded[place] += amount
    for address in (address for below in beneath for address in below.contents.samples):
        if address in samples:
            shares[samples[address][0]] += samples[address][1]
    size = sum(node.contents.bytes for node in nodes)
    unwritten = sum(
        (each.seen.buffer_bytes or 0) - each.later_resident
        for each in beneath
        if each.later_resident is not None
    )
    resident = max(size - unwritten, 0)
    length, cap = (sum(getattr(node, it) or 0 for node in nodes) for it in ("length", "cap"))
    ceiling = size * cap / length if 0 < length < cap else size
    return Holding(
        name if len(nodes) > 1 else choice.name_of(nodes[0]),
        round(resident),
        round(ceiling) if resident < FILLED * ceiling else None,
        dict(shares),
        [place for place, found in shares.items() if found >= LEAST_FOUND * recorded[place]],
    )
