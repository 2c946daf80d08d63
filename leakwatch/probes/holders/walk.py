"""The breadth-first walk that finds where sampled blocks hang. It keeps ids, not objects."""

from __future__ import annotations

import gc
import sys
import time
from array import array
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from leakwatch.probes.holders.buffers import HIDDEN_OWNERS
from leakwatch.probes.holders.roots import (
    Root,
    find_roots,
    is_running,
    own_namespaces,
    resumable_locals,
)
from leakwatch.probes.holders.shapes import (
    Shape,
    Shapes,
    entries,
    pointers_in,
)
from leakwatch.probes.tracer import Sample
from leakwatch.readings import KIB, Line

MOST_CPU_SECONDS = 4.0
MOST_SECONDS = 20.0
MOST_NODES = 2_000_000
# A long container is walked in chunks, the newest entries first, since only those were sampled.
CHUNK = 2000
MOST_ENTRIES = 1_000_000
# Containers this long and buffers this large are measured again even if no sample is in them.
LONG = 8
LARGE_BYTES = 256 * KIB
MOST_MARKS = 50_000
# An object starts at its block's start, or after the collector's header, or after two headers.
_HEADERS = (0, 16, 32)
# The references to a child that only its parent has: the parent's, the list's, and the loop's two.
_SOLE_OWNER = 4

# The order in which things are walked. The path found first is the one that is followed again, so
# it must last: the user's globals come first, and then each frame in turn, from the outermost.
USER, FRAMES, CAPPED, OLDER_ENTRIES, LIBRARY = range(5)


class Walk:
    def __init__(self, samples: Mapping[int, Sample], sought: Collection[Line]) -> None:
        self.shapes = Shapes()
        self.roots: dict[int, Root] = {}
        self.ids, self.types, self.parents = array("Q"), array("Q"), array("i")
        self.hits: dict[int, int] = {}  # the node that owns each sampled address
        self.owners: list[int] = []  # nodes that own native memory
        self.long: list[tuple[int, int]] = []  # the length and node of long containers
        self.buffer_parents: set[int] = set()  # nodes that hold a large buffer or a graph
        self.graphs = 0  # how many tensors with an autograd graph it met
        self.complete = False
        self._samples = {key: each for key, each in samples.items() if each.line in sought}
        self._targets = {
            address + header: address
            for address, sample in samples.items()
            for header in (_HEADERS if sample.is_object else (0,))
            if header < sample.size
        }
        self._has_left_entries = False
        self._seen: set[int] = set()
        self._queues: list[deque[Any]] = [deque() for _ in range(LIBRARY + 1)]

    def run(self) -> Iterator[None]:
        """Yields often. Goes into libraries only for objects not yet found."""
        self._seen = own_namespaces()
        for root, namespace in find_roots().items():
            is_module = root.place is None
            if not is_module or id(namespace) not in self._seen:
                self._seen.update([id(namespace)] * is_module)
                node = self._add(namespace, -1)
                self.roots[node] = root
                level = FRAMES if not is_module else USER if root.is_users else LIBRARY
                self._queues[level] += namespace, node
        del namespace
        spent, last_level = 0.0, OLDER_ENTRIES - 1
        ends = time.monotonic() + MOST_SECONDS
        while spent < MOST_CPU_SECONDS and len(self.ids) < MOST_NODES and time.monotonic() < ends:
            began = time.thread_time()
            order = list(range(last_level + 1))
            if spent > MOST_CPU_SECONDS / 2 and last_level == LIBRARY:
                order[-2:] = LIBRARY, OLDER_ENTRIES  # a huge data set must not take all the time
            if not self._advance(order, began + 0.01):
                if last_level == LIBRARY:
                    self.complete = not self._has_left_entries
                    break
                if self._found_enough():
                    break
                last_level += 1
            elif last_level >= OLDER_ENTRIES and self._found_enough():
                break
            elif spent > MOST_CPU_SECONDS / 2:
                last_level = LIBRARY
            spent += time.thread_time() - began
            yield
        for queue in self._queues:
            queue.clear()
        self._seen.clear()

    def visit_all(self, objects: list[object]) -> Iterator[None]:
        """Looks for samples in these objects and in what only they refer to."""
        self._seen = set(map(id, objects))
        for start in range(0, len(objects), CHUNK):
            for obj in objects[start : start + CHUNK]:
                node = self._add(obj, -1)
                self._match(obj, self.shapes.of(obj), node)
                self._queues[USER] += obj, node
            while self._advance([USER, CAPPED], time.thread_time() + 0.01, only_untracked=True):
                yield

    def _found_enough(self) -> bool:
        """Whether every line has a third of its objects' bytes found; the rest are inner parts."""
        balance: dict[object, float] = {}
        for address, sample in self._samples.items():
            if sample.is_object or sample.may_be_owned:
                share = 2.0 if address in self.hits else -1.0
                balance[sample.line] = balance.get(sample.line, 0.0) + share * sample.bytes
        total = sum(sample.bytes for sample in self._samples.values())
        return all(amount > -total / 50 for amount in balance.values())

    def _advance(self, order: list[int], until: float, only_untracked: bool = False) -> bool:
        while time.thread_time() < until:
            level = next((level for level in order if self._queues[level]), None)
            if level is None:
                return False
            queue = self._queues[level]
            for _ in range(1 if level in (FRAMES, OLDER_ENTRIES) else min(len(queue) // 2, 50)):
                obj, node = queue.popleft(), queue.popleft()
                children = self._children(obj, node, level)
                if only_untracked:
                    children = [child for child in children if not gc.is_tracked(child)]
                self._visit(children, node, LIBRARY if level == LIBRARY else USER)
                if len(children) >= CHUNK:
                    break
        return True

    def _children(self, obj: Any, node: int, level: int) -> list[object]:
        if level == OLDER_ENTRIES:
            return self._older_entries(obj, node)
        shape = self.shapes.of(obj)
        length = shape.length(obj) if shape.length else 0
        if length >= LONG and level != LIBRARY and len(self.long) < MOST_MARKS:
            self.long.append((length, node))
        if is_running(obj):
            return [*resumable_locals(obj).values(), *gc.get_referents(obj)]
        if length <= CHUNK:
            return gc.get_referents(obj)
        self._has_left_entries |= length > MOST_ENTRIES
        self._queues[OLDER_ENTRIES] += (obj, None), node
        return entries(obj, 0, CHUNK)

    def _older_entries(self, state: tuple[Any, list[object] | None], node: int) -> list[object]:
        container, left = state
        if left is None:
            left = entries(container, CHUNK, MOST_ENTRIES)[::-1]
        chunk = left[-CHUNK:]
        del left[-CHUNK:]
        if left:
            self._queues[OLDER_ENTRIES] += (None, left), node
        return chunk

    def _visit(self, children: list[Any], parent: int, level: int) -> None:
        shapes, targets, seen, queues = self.shapes, self._targets, self._seen, self._queues
        for child in children:
            shape = shapes.get(id(type(child))) or shapes.of(child)
            role, key = shape.role, id(child)
            if role == "atom":
                if key in targets and targets[key] not in self.hits:
                    self.hits[targets[key]] = self._add(child, parent)
                if shape.buffer and len(child) >= LARGE_BYTES:
                    self.buffer_parents.add(parent)
                continue
            if role == "skip" or key in seen:
                continue
            if role == "class" and level != LIBRARY and not shapes.of_class(child).is_users:
                continue  # its module leads to it by a better path than its instances do
            if sys.getrefcount(child) > _SOLE_OWNER:  # only then can it be met again
                seen.add(key)
            node = self._add(child, parent)
            if role == "buffer":  # never queued, so that a large one is let go at once
                self._visit(self._match(child, shape, node) + gc.get_referents(child), node, level)
                continue
            if key in targets or shape.pointer_words:
                self._match(child, shape, node)
            if shape.opaque and len(self.owners) < MOST_MARKS:
                self.owners.append(node)
            queues[level if level == LIBRARY else _level(child, level)] += child, node

    def _add(self, obj: object, parent: int) -> int:
        self.ids.append(id(obj))
        self.types.append(id(type(obj)))
        self.parents.append(parent)
        return len(self.ids) - 1

    def _match(self, obj: object, shape: Shape, node: int) -> list[object]:
        """Notes the samples that an object owns, and returns a buffer's hidden parts."""
        addresses = [id(obj), *pointers_in(obj, shape.pointer_words)]
        buffer = shape.buffer and shape.buffer(obj)
        if buffer:
            addresses.append(buffer.address)
            self.graphs += buffer.has_graph
            hidden = buffer.has_graph or buffer.on_device or shape.name in HIDDEN_OWNERS
            if hidden and len(self.owners) < MOST_MARKS:
                self.owners.append(node)
            if buffer.has_graph or buffer.bytes >= LARGE_BYTES:
                self.buffer_parents.add(self.parents[node])
        for address in addresses:
            if address in self._targets:
                self.hits.setdefault(self._targets[address], node)
        return list(buffer.parts) if buffer else []


def _level(obj: Any, level: int) -> int:
    kind = type(obj)
    if kind is dict:  # a copy of some function's locals, as in SB3's `callback.locals`
        return LIBRARY if len(obj) < 200 and "self" in obj else level
    if kind is deque:  # what is in a ring and in a leak at once belongs to the leak
        return level if obj.maxlen is None else max(level, CAPPED)
    return level
