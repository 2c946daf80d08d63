"""The paths that were followed, as a tree of names, each with its size then and now."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from leakwatch.analysis.heap.capacity import counted, owners_cap
from leakwatch.model.heap import Contents, Link, LiveObject, ObjectType, Paths, Root, RootKind
from leakwatch.support.masking import MASK, holds_secrets, masked, masked_items

# In a container longer than this, an index may lead to another entry at the next look.
SHORT = 16
_LONGEST_KEY = 40
_NAMESPACE = ObjectType("dict", ("builtins.dict",), "container")
_THREAD_LOCAL = "_thread._local"
# The label of a thread-local object's dict of threads, whose values are that object's namespaces.
_BY_THREAD = "by thread"


@dataclass(eq=False)
class PathNode:
    label: str  # as it would be written in code; empty for a root
    type: ObjectType
    seen: LiveObject  # at the latest look
    step: int = -1
    root: Root | None = None
    contents: Contents = field(default_factory=Contents)
    children: list[PathNode] = field(default_factory=list)
    length: int | None = None  # entries; for a buffer, bytes; for a graph, nodes
    later_length: int | None = None
    cap: int | None = None
    is_graph: bool = False
    is_remainder: bool = False  # its largest parts have been taken out, to be named apart
    resident: int | None = None
    later_resident: int | None = None
    # Weak, or the tree would be garbage for the collector, and for the next copy to find.
    parent: weakref.ref[PathNode] | None = None

    @property
    def hits(self) -> int:
        return self.contents.hits

    @property
    def counted_length(self) -> int:
        """The length that goes with its bytes. The program runs on between the copy and a look."""
        return self.contents.length or self.length or 0

    @property
    def grew(self) -> bool:
        return self.length is not None and (self.later_length or 0) > self.length

    @property
    def is_one_of_many(self) -> bool:
        return any((above.length or 0) > SHORT for above in self.path()[-3:-1])

    @property
    def is_chain(self) -> bool:
        """Whether most of it lies in another of its own class, as a linked list does."""
        largest = max(self.children, key=lambda child: child.contents.bytes, default=None)
        return self.type.is_instance and largest is not None and largest.type == self.type

    def below(self) -> Iterator[PathNode]:
        yield self
        for child in self.children:
            yield from child.below()

    def samples(self) -> Iterator[int]:
        """The addresses of the sampled blocks at and beneath it."""
        return (address for node in self.below() for address in node.contents.samples)

    def path(self) -> list[PathNode]:
        parent = self.parent and self.parent()
        return [*parent.path(), self] if parent else [self]


def all_nodes(tops: Iterable[PathNode]) -> list[PathNode]:
    return [node for top in tops for node in top.below()]


def build_nodes(
    paths: Paths, contents: Sequence[Contents], first_look: Sequence[LiveObject | None]
) -> list[PathNode]:
    """A tree for each root. An instance's dict and a closure's cells have no place in a path."""
    roots = [PathNode("", _NAMESPACE, LiveObject(0), root=root) for root in paths.roots]
    # For each root and step: the node that its children belong to, and the name that it hands on.
    places: list[tuple[PathNode, str | None]] = [
        (node, None if root.kind is RootKind.GARBAGE else ".")
        for node, root in zip(roots, paths.roots, strict=True)
    ]
    for index, (step, seen) in enumerate(zip(paths.steps, first_look, strict=True)):
        parent, handed_on = places[step.parent]
        label = _label(seen, step.type, handed_on, parent) if seen else ""
        if seen is None or seen.link is Link.NAMESPACE or label in (".__closure__", _BY_THREAD):
            places.append((parent, "."))
        elif _THREAD_LOCAL in parent.type.lineage and label == "<dict>":
            places.append((parent, _BY_THREAD))
        elif step.type.lineage == ("builtins.cell",):
            places.append((parent, label))
        else:
            node = PathNode(label, step.type, seen, index, contents=contents[index])
            node.parent = weakref.ref(parent)
            parent.children.append(node)
            places.append((node, "." if label == ".__globals__" else None))
            _measure(node, seen)
            node.length = node.later_length
            if seen.length is not None and node.cap is None and parent.seen.members:
                node.cap = owners_cap(parent.seen.members, label[1:], seen.length)
            continue
        parent.contents.samples += contents[index].samples
    for root in roots:
        root.contents.hits = sum(child.hits for child in root.children)
    return roots


def look_again(node: PathNode, look: Sequence[LiveObject | None]) -> None:
    """Measures the nodes beneath this one that still are what they were."""
    for child in node.children:
        seen, before = look[child.step], child.seen
        # A name, or a field of a native object, is the same one when it has a new value.
        is_placed = before.link not in (Link.INDEX, Link.UNNAMED) or (node.length or 0) <= SHORT
        if seen and (seen.address == before.address or (is_placed and seen.label == before.label)):
            _measure(child, seen)
            look_again(child, look)


def _measure(node: PathNode, seen: LiveObject) -> None:
    node.seen = seen
    if node.label == ".__globals__" or node.is_graph:
        return
    if count := counted(node.type, seen):
        node.later_length, node.cap = count[0], count[1] or node.cap
    else:
        node.later_length = seen.buffer_bytes


def _label(seen: LiveObject, kind: ObjectType, handed_on: str | None, parent: PathNode) -> str:
    """`handed_on` is "." where keys are attributes, or the name of the cell that holds this."""
    if handed_on not in (None, "."):
        return handed_on or ""
    is_name = isinstance(seen.label, str) and seen.label.isidentifier()
    if seen.link is Link.ATTRIBUTE or (seen.link is Link.KEY and handed_on and is_name):
        return f".{seen.label}"
    if seen.link is Link.CLOSURE_CELL:
        return f".<closure>.{seen.label}"
    if seen.link is Link.KEY and holds_secrets(parent.label):
        return f"[{MASK!r}]"
    if seen.link in (Link.KEY, Link.INDEX):
        return f"[{_key_text(seen.label)}]"
    return f"<{kind.name}>"


def _key_text(key: object) -> str:
    if isinstance(key, str):
        return repr(masked(key)[:_LONGEST_KEY])
    if isinstance(key, tuple):
        return f"({', '.join(map(_key_text, masked_items(key)))})"
    if isinstance(key, list):
        return f"<{key[0]} {key[1]:#x}>"
    return "<int>" if isinstance(key, int) and abs(key) >= 2**128 else repr(key)
