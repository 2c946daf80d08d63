"""Which spots on the paths to growing memory are its holders, and what to call them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from leakwatch.analysis.heap.spots import Spot
from leakwatch.heap import MOST_GRAPH_NODES, RootKind

# A child with this share of a container's samples is where they really gather.
DOMINANT = 0.75
# A list of envs or models is no longer than this.
MOST_SIBLINGS = 64
_FIXED_KEY = re.compile(r"\['[^\d]*'\]|\..*|<.*")
# A stack of wrappers of one type is shorter than this.
LEAST_LINKS = 8
# A path through a library that has more names than this is given from its last object on.
LONGEST_PATH = 5


def grew(spot: Spot) -> bool:
    return spot.grew or (spot.is_graph and spot.later_length == MOST_GRAPH_NODES)


def holders(spot: Spot, conclusive: bool) -> Iterator[Spot]:
    """The outermost things that grew and, where nothing did, where the samples fan out."""
    if grew(spot) or starts_chain(spot) or (spot.hits and _is_fan_out(spot, conclusive)):
        yield spot
    else:
        for child in spot.children:
            yield from holders(child, conclusive)


def _is_fan_out(spot: Spot, conclusive: bool) -> bool:
    if spot.length is None or spot.seen.buffer_bytes is not None:
        return bool(spot.length)  # a view has no bytes of its own
    if spot.seen.length is None:  # a queue or a replay buffer, which keeps its own count
        return True
    growing = [child for child in spot.children if child.hits and any(map(grew, child.below()))]
    # A buffer is one sample, however large it grows.
    gathering = [child for child in spot.children if child.hits > 1 or child in growing]
    if 2 * len(growing) > len(gathering) and spot.length <= MOST_SIBLINGS:
        return False
    if spot.cap:
        return True
    fixed = all(_FIXED_KEY.fullmatch(child.label) for child in spot.children if child.hits)
    if fixed and spot.length <= MOST_SIBLINGS and any(child.hits for child in spot.children):
        return False
    dominant = (child for child in gathering if child.hits > DOMINANT * spot.hits)
    if any(child.seen.buffer_bytes is None for child in dominant):
        return False
    instances = [child for child in gathering if child.length is None]
    siblings = len(instances) == spot.length <= MOST_SIBLINGS
    return conclusive or not siblings


def starts_chain(spot: Spot) -> bool:
    """A linked list has no container: its holder is the name of its head."""
    link = spot
    for _ in range(LEAST_LINKS):
        following = [
            child
            for child in link.children
            if child.hits > DOMINANT * link.hits and child.type.lineage == spot.type.lineage
        ]
        if not following or spot.root:
            return False
        link = following[0]
    return True


def _is_instance(spot: Spot) -> bool:
    standard = spot.type.lineage[:1] and spot.type.lineage[0].startswith(
        ("builtins.", "functools.")
    )
    return spot.type.role == "other" and not standard


def is_library_local(spot: Spot) -> bool:
    first, *rest = spot.path()
    in_package = first.root is not None and first.root.is_local and first.root.owner != "user"
    return in_package and not any(each.seen.function or _is_instance(each) for each in rest)


def _written(spot: Spot) -> str:
    """An object that is reached by no name is shown by its type; plumbing is left out."""
    if not spot.label.startswith("<"):
        return spot.label
    return f".<{spot.type.name}>" if _is_instance(spot) else ""


def name_of(spot: Spot) -> str:
    """The path from the last name that the user knows: their class, global or local."""
    path = spot.path()
    root = path[0].root
    assert root is not None

    def tail(start: int) -> str:
        return "".join(map(_written, path[start:]))

    def local(start: int, function: str) -> str:
        return f"{tail(start).removeprefix('.')} (local of {function})"

    owners = [at for at in range(1, len(path) - 1) if _is_instance(path[at]) and tail(at + 1)]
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
    if root.is_local:
        return local(1, root.name)
    if root.kind is RootKind.GLOBALS or root.name in ("__main__", "__mp_main__"):
        return tail(1).removeprefix(".")
    return root.name + tail(1)


def steps_of(spot: Spot) -> tuple[tuple[str, str], ...]:
    """Each name from the root on, with its type."""
    first, *rest = spot.path()
    assert first.root is not None
    module = "__main__" if first.root.kind is RootKind.GLOBALS else first.root.name
    start = (f"{first.root.name}()", "frame") if first.root.is_local else (module, "module")
    return (start, *((re.sub(r"^<.*", "", each.label), each.type.name) for each in rest))
