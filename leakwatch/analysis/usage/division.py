"""How far down a path a holder lies: as deep as it takes to reach what deleting would free."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from leakwatch.analysis.heap.choice import BARE_POINTERS, DOMINANT, NUMBERED_KEY
from leakwatch.analysis.heap.device_roles import is_one_of, is_optimizer
from leakwatch.analysis.heap.largest import FEW, is_in_few_fields
from leakwatch.analysis.heap.path_nodes import PathNode
from leakwatch.libraries import LIBRARIES

# What an object has besides its named parts is worth a row from this share of it.
LEAST_REMAINDER = 0.01

_is_model = is_one_of([name for library in LIBRARIES for name in library.model_types])


def holders_beneath(node: PathNode) -> Iterator[PathNode]:
    """No byte is in two of them. What an object has besides its named parts keeps its name."""
    parts = _parts_to_name(node)
    for part in parts:
        yield from holders_beneath(part)
    if not parts:
        yield node
    elif _bytes_of(parts) < (1 - LEAST_REMAINDER) * node.contents.bytes:
        yield _without(node, parts)


def _parts_to_name(node: PathNode) -> Sequence[PathNode]:
    if not node.children or node.cap is not None or node.seen.buffer_bytes is not None:
        return ()
    if _is_model(node.type):
        others = [it for it in node.children if not _has_layers_or_weights(it)]
        return others if _bytes_of(others) > (1 - DOMINANT) * node.contents.bytes else ()
    if node.is_chain:
        return ()
    largest = max(node.children, key=lambda child: child.contents.bytes)
    if largest.type.module.startswith(BARE_POINTERS):
        return ()
    is_internal = (_is_private(largest) and node.type.owner == "library") or (
        largest.label.startswith("<") and node.type.is_instance
    )
    if is_internal and not any(map(_is_familiar, largest.below())):
        return ()
    # Deleting a trainer frees little, since the running loop has its parts too.
    is_shared = node.contents.own_bytes < DOMINANT * node.contents.bytes
    is_list = NUMBERED_KEY.fullmatch(largest.label) and (
        (node.length or 0) > FEW or largest.type.role == "buffer"
    )
    return node.children if (is_shared and not is_list) or is_in_few_fields(node) else ()


def _is_familiar(node: PathNode) -> bool:
    """Whether the user knows it, even by a path through a library's private attributes."""
    kind = node.type
    return _is_model(kind) or is_optimizer(kind) or (kind.is_instance and kind.owner == "user")


def _has_layers_or_weights(field: PathNode) -> bool:
    return _is_model(field.type) or (_is_private(field) and not field.type.is_instance)


def _is_private(node: PathNode) -> bool:
    return node.label.startswith("._") and not node.label.endswith("__")


def _bytes_of(nodes: Sequence[PathNode]) -> float:
    return sum(node.contents.bytes for node in nodes)


def _without(node: PathNode, parts: Sequence[PathNode]) -> PathNode:
    size = node.contents.bytes - _bytes_of(parts)
    return replace(
        node,
        contents=replace(node.contents, bytes=size, own_bytes=min(node.contents.own_bytes, size)),
        children=[child for child in node.children if child not in parts],
        is_remainder=True,
    )
