"""What a holder is, in a few words, and the largest things inside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from leakwatch.analysis.heap.choice import DOMINANT
from leakwatch.analysis.heap.holders import FILLED
from leakwatch.analysis.heap.path_nodes import PathNode
from leakwatch.report import Piece
from leakwatch.support import units

MOST_PIECES, MOST_SIDE_BY_SIDE, MOST_DEPTH = 16, 6, 3
# A piece has at least this share of its holder. With nearly all, it is named along with its parent.
LEAST_SHARE, NEARLY_ALL = 0.02, 0.95


def detail_of(nodes: Sequence[PathNode]) -> str:
    first, *others = [node for node in nodes if not node.is_remainder] or nodes
    text = f"{len(others) + 1} like {_described(first)}" if others else _described(first)
    if first.is_remainder:
        text = f"the rest of {text}"
    elif any(node.contents.has_graph for node in nodes):
        text += ", with the autograd graph behind it"
    whole = sum(node.contents.bytes for node in nodes)
    alone = sum(node.contents.own_bytes for node in nodes)
    if alone < DOMINANT * whole:
        text += f" ({units.size(whole - alone)} of it is held elsewhere too)"
    return text


def _described(node: PathNode) -> str:
    seen, name = node.seen, node.type.name.replace("_lru_cache_wrapper", "cache")
    if node.is_chain:
        return f"a chain of {name}"
    if base := next((it for it in node.children if _is_viewed(it, node)), None):
        return f"a view of {_described(base)}"
    if seen.shape is not None:
        noun = "array" if name == "ndarray" else name.lower() if name == "Tensor" else name
        sizes = " x ".join(f"{size:,}" for size in seen.shape)
        return f"one {noun} of {seen.element_type}" + f", {sizes}" * bool(sizes)
    if seen.length is None:
        return f"one {name}"
    entries = seen.element_type or ("entry" if seen.length == 1 else "entries")
    return f"one {name} of {seen.length:,} {entries}"


def _is_viewed(child: PathNode, node: PathNode) -> bool:
    are_arrays = child.seen.shape is not None and node.seen.shape is not None
    return are_arrays and not node.seen.buffer_bytes and child.seen.shape != node.seen.shape


def ceiling_of(nodes: Sequence[PathNode]) -> int | None:
    """What a buffer that has yet to fill will take."""

    def when_full(node: PathNode) -> float:
        size, length = node.contents.bytes, node.counted_length
        if 0 < length < (node.cap or 0):
            return size * (node.cap or 0) / length
        return max(size, 0 if node.seen.on_device else node.seen.buffer_bytes or 0)

    ceiling = sum(map(when_full, nodes))
    return round(ceiling) if sum(node.contents.bytes for node in nodes) < FILLED * ceiling else None


def pieces_of(nodes: Sequence[PathNode]) -> tuple[Piece, ...]:
    least = LEAST_SHARE * sum(node.contents.bytes for node in nodes)
    inside = nodes if len(nodes) > 1 else nodes[0].children
    for depth in reversed(range(MOST_DEPTH)):
        if len(pieces := tuple(islice(_pieces(inside, least, 0, depth), 999))) <= MOST_PIECES:
            break
    return pieces


def _written(node: PathNode) -> str:
    return f".{node.label}" if node.label.startswith("<") else node.label


def _pieces(nodes: Sequence[PathNode], least: float, depth: int, deepest: int) -> Iterator[Piece]:
    for node in sorted(nodes, key=lambda it: -it.contents.bytes)[:MOST_SIDE_BY_SIDE]:
        name, size = _written(node), node.contents.bytes
        if size < least:
            return
        while node.seen.shape is None and (
            only := next(
                (it for it in node.children if it.contents.bytes > NEARLY_ALL * size), None
            )
        ):
            name, node = name + _written(only), only
        yield Piece(name, round(size), _described(node), depth)
        if depth < deepest:
            yield from _pieces(node.children, least, depth + 1, deepest)
