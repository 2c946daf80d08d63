"""Which nodes on the paths to growing memory are its holders, and what to call them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

from leakwatch.analysis.heap.path_nodes import PathNode
from leakwatch.libraries.library import ShellCache
from leakwatch.model.heap import MOST_GRAPH_NODES, Root, RootKind

# A child with this share of a container's samples is where they really gather.
DOMINANT = 0.75
# A list of envs or models is no longer than this.
MOST_SIBLINGS = 64
NUMBERED_KEY = re.compile(r"\[[^\]]*\d[^\]]*\]")
_FIXED_KEY = re.compile(r"\['[^\d]*'\]|\..*|<.*")
# A stack of wrappers of one type is shorter than this.
LEAST_LINKS = 8
# A path through a library that has more names than this is given from its last object on.
LONGEST_PATH = 5
# Such an object only has an address, so its owner is named in its place.
BARE_POINTERS = ("ctypes", "_ctypes", "_cffi_backend")


def grew(node: PathNode) -> bool:
    return node.grew or (node.is_graph and node.later_length == MOST_GRAPH_NODES)


def holders(node: PathNode, conclusive: bool) -> Iterator[PathNode]:
    """The outermost nodes that grew or, if none did, those whose samples spread over many entries."""
    is_whole = grew(node) or node.type.is_opaque or starts_chain(node)
    if (
        is_whole
        or is_native_container(node)
        or (node.hits and _holds_its_samples(node, conclusive))
    ):
        yield node
    else:
        for child in node.children:
            yield from holders(child, conclusive)


def is_in_doubt(node: PathNode) -> bool:
    """Whether it is a container of native objects, which may pile up or may each grow inside."""
    is_numbered = any(NUMBERED_KEY.fullmatch(it.label) for it in node.children if it.hits)
    return is_numbered and node.contents.native_hits > node.hits / 2


def is_native_container(node: PathNode) -> bool:
    """Whether most of its samples hang from its own native pointers."""
    parts = (child for child in node.children if not child.type.module.startswith(BARE_POINTERS))
    own = node.contents.native_hits - sum(child.contents.native_hits for child in parts)
    return node.root is None and node.length is None and own > node.hits / 2


def _holds_its_samples(node: PathNode, conclusive: bool) -> bool:
    """False if the holder lies further down: in a field, in one large entry, or in each sibling."""
    if node.length is None or node.seen.buffer_bytes is not None:
        return bool(node.length)  # a view has no bytes of its own
    if node.seen.length is None:  # a queue or a replay buffer, which keeps its own count
        return True
    growing = [child for child in node.children if child.hits and any(map(grew, child.below()))]
    # A buffer is one sample, however large it grows.
    gathering = [child for child in node.children if child.hits > 1 or child in growing]
    if 2 * len(growing) > len(gathering) and node.length <= MOST_SIBLINGS:
        return False
    if node.cap:
        return True
    # The newest entry may have all of a list's samples. Only time tells that from an entry that grows.
    if is_in_doubt(node):
        return not conclusive
    fixed = all(_FIXED_KEY.fullmatch(child.label) for child in node.children if child.hits)
    if fixed and node.length <= MOST_SIBLINGS and any(child.hits for child in node.children):
        return False
    dominant = (child for child in gathering if child.hits > DOMINANT * node.hits)
    if any(child.seen.buffer_bytes is None for child in dominant):
        return False
    instances = [child for child in gathering if child.length is None]
    siblings = len(instances) == node.length <= MOST_SIBLINGS
    return conclusive or not siblings


def starts_chain(node: PathNode) -> bool:
    """A linked list has no container: its holder is the name of its head."""
    link = node
    for _ in range(LEAST_LINKS):
        following = [
            child
            for child in link.children
            if child.hits > DOMINANT * link.hits and child.type.lineage == node.type.lineage
        ]
        if not following or node.root:
            return False
        link = following[0]
    return True


def modules_owning(node: PathNode) -> tuple[str, ...]:
    """Those of the libraries' objects above it, the nearest first, up to anything of the user's."""
    root, *between, _ = node.path()
    if any(each.type.lineage == ("builtins.function",) for each in between):
        return ()  # a closure, which a library may only have been given
    owners = [each.type for each in reversed(between) if each.type.is_instance]
    modules = [kind.module for kind in takewhile(lambda kind: kind.owner == "library", owners)]
    assert root.root is not None
    in_module = root.root.kind is RootKind.MODULE and root.root.owner == "library"
    return (*modules, *[root.root.name] * (in_module and len(modules) == len(owners)))


def name_of_cycle(root: PathNode) -> str:
    """From a cycle's head to itself, as in `Episode.on_done.__self__`."""
    assert root.root is not None
    return root.root.name + "".join(map(_written, list(root.below())[1:]))


def is_library_local(node: PathNode) -> bool:
    first, *rest = node.path()
    in_package = first.root is not None and first.root.is_local and first.root.owner != "user"
    return in_package and not any(each.seen.function or each.type.is_instance for each in rest)


def _written(node: PathNode) -> str:
    """An object that is reached by no name is shown by its type; plumbing is left out."""
    if not node.label.startswith("<"):
        return node.label
    return f".<{node.type.name}>" if node.type.is_instance else ""


def shell_cache_of(node: PathNode) -> ShellCache | None:
    """A module's globals can be reached from any of its functions, and are not kept by those."""
    own = takewhile(lambda each: each.label != ".__globals__", reversed(node.path()))
    return next((each.seen.shell_cache for each in own if each.seen.shell_cache), None)


def name_of(node: PathNode) -> str:
    """The path from the last name that the user knows: their class, global or local."""
    if cache := shell_cache_of(node):
        return cache.name
    path = node.path()
    root = path[0].root
    assert root is not None

    def tail(start: int) -> str:
        return "".join(map(_written, path[start:]))

    def local(start: int, function: str) -> str:
        return f"{tail(start).removeprefix('.')} (local of {function})"

    owners = [at for at in range(1, len(path) - 1) if path[at].type.is_instance and tail(at + 1)]
    for at in reversed(range(1, len(path) - 1)):
        if path[at].label == ".__globals__":
            return tail(at + 1).removeprefix(".")
        if path[at].seen.function and path[at + 1].label.startswith("."):
            return local(at + 1, path[at].seen.function)
        if path[at].type.owner == "user" and at in owners:
            return path[at].type.name + tail(at + 1)
    is_nameless = root.kind is RootKind.TEMPORARIES
    is_long = sum(map(bool, map(_written, path))) > LONGEST_PATH
    if owners and (is_long or is_nameless or (root.is_local and root.owner != "user")):
        return path[owners[-1]].type.name + tail(owners[-1] + 1)
    if is_nameless:
        return f"{path[1].label}{tail(2)} (local of {root.name})"
    return _from_root(root, tail(1))


def name_by_variable(node: PathNode) -> str:
    """The path from the user's own variable if that is short and plain, and otherwise as `name_of`."""
    top, *path = node.path()
    root, labels = top.root, [each.label for each in path]
    assert root is not None
    opaque = (".<", "[<", ".__")  # an object with no name, a key with no text, or plumbing
    is_plain = all(it.startswith((".", "[")) and not it.startswith(opaque) for it in labels)
    is_known = root.owner == "user" and labels[0] not in (".self", ".cls")
    if not (is_known and is_plain and len(labels) <= LONGEST_PATH) or shell_cache_of(node):
        return name_of(node)
    return _from_root(root, "".join(labels))


def _from_root(root: Root, tail: str) -> str:
    if root.is_local:
        return f"{tail.removeprefix('.')} (local of {root.name})"
    if root.kind is RootKind.GLOBALS or root.name in ("__main__", "__mp_main__"):
        return tail.removeprefix(".")
    return root.name + tail


def by_name(
    nodes: Iterable[PathNode], name: Callable[[PathNode], str] = name_of
) -> dict[str, list[PathNode]]:
    """Those that differ only in an index, such as one list in each of four envs, are one holder."""
    alike: dict[str, list[PathNode]] = {}
    for node in nodes:
        alike.setdefault(NUMBERED_KEY.sub("[*]", name(node)), []).append(node)
    return {key if len(these) > 1 else name(these[0]): these for key, these in alike.items()}


def steps_of(node: PathNode) -> tuple[tuple[str, str], ...]:
    """Each name from the root on, with its type."""
    first, *rest = node.path()
    assert first.root is not None
    module = "__main__" if first.root.kind is RootKind.GLOBALS else first.root.name
    start = (f"{first.root.name}()", "frame") if first.root.is_local else (module, "module")
    return (start, *((re.sub(r"^<.*", "", each.label), each.type.name) for each in rest))
