"""What a holder contains: its deep size, with each buffer once, and what its entries are."""

from __future__ import annotations

import gc
import types
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from leakwatch.probes.holders.buffers import HIDDEN_OWNERS
from leakwatch.probes.holders.shapes import Shape, Shapes, basic_size_of, entries

MOST_OBJECTS = 30_000
# A long container is measured in a few runs of neighbours, since neighbours often share a buffer.
RUNS, RUN_LENGTH = 4, 48
# Entries are sampled among this many of the newest.
MOST_ENTRIES = 1_000_000
# How far below the holder an object still counts as one of its entries.
ENTRY_DEPTH = 4
_HEADER_BYTES = 32
_PLAIN = frozenset(map(id, (int, float, complex, str, bytes, list, tuple, dict, set, frozenset)))
_SIZED = (dict, list, set, deque, tuple, str, bytes)


@dataclass
class Contents:
    bytes: int = 0
    entry_types: dict[str, None] = field(default_factory=dict)
    owns_native: bool = False
    has_graph: bool = False
    on_device: bool = False


def measure(holder: object, shapes: Shapes, outside: Collection[int]) -> Contents:
    """`outside` are the ids of objects that are not part of it, such as those on its path."""
    contents = Contents()
    counted: dict[int, tuple[int, float, int]] = {}  # size, how many it stands for, and its run
    held = []  # keeps ids from being reused
    pending = deque([(holder, 1.0, 0, 0)])
    while pending and len(counted) < MOST_OBJECTS:
        obj, weight, run, depth = pending.popleft()
        shape, key = shapes.of(obj), id(obj)
        if shape.role in ("skip", "class") or (depth and key in outside):
            continue
        size, children = _own_size(obj, shape), []
        if shape.role == "buffer" and shape.buffer and (buffer := shape.buffer(obj)):
            key = buffer.address if buffer.bytes and buffer.address else key
            size, children = size + buffer.bytes + buffer.overhead_bytes, list(buffer.parts)
            contents.has_graph |= buffer.has_graph and depth <= ENTRY_DEPTH
            contents.on_device |= buffer.on_device
        if key in counted:
            if counted[key][2] != run:  # met in two runs: all entries share this one
                counted[key] = counted[key][0], 1.0, run
            continue
        counted[key] = size, weight, run
        if shape.role != "buffer":
            held.append(obj)
        if 0 < depth <= ENTRY_DEPTH:
            contents.entry_types.update(dict.fromkeys(shape.lineage if depth < 3 else ()))
        contents.owns_native |= shape.opaque or shape.name in HIDDEN_OWNERS or contents.has_graph
        length = shape.length(obj) if shape.length else 0
        if length and not issubclass(type(obj), (*_SIZED, frozenset)):
            length = len(gc.get_referents(obj))  # a cache has several for each entry
        if length > RUNS * RUN_LENGTH:
            stride = min(length, MOST_ENTRIES) // RUNS
            share = weight * length / (RUNS * RUN_LENGTH)
            for number in range(RUNS):
                chosen = entries(obj, number * stride, number * stride + RUN_LENGTH)
                pending += ((each, share, run or number + 1, depth + 1) for each in chosen)
        elif shape.role != "atom" and type(obj) is not types.FrameType:
            children += gc.get_referents(obj)
            pending += ((each, weight, run, depth + 1) for each in children)
    contents.bytes = round(sum(size * weight for size, weight, _ in counted.values()))
    return contents


def _own_size(obj: Any, shape: Shape) -> int:
    # Imported late, as it imports NumPy. It runs `__sizeof__`, so it gets exact built-ins only.
    from pympler.asizeof import flatsize

    kind = type(obj)
    if id(kind) in _PLAIN:
        return int(flatsize(obj))  # type: ignore[no-untyped-call]
    base = next((base for base in _SIZED if issubclass(kind, base)), None)
    return _HEADER_BYTES + (base.__sizeof__(obj) if base else basic_size_of(kind))
