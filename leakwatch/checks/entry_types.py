"""What a leaking container gains with each call, by type, judged from its newest entries.

None of the user's code runs here: containers are read through the built-in types' own methods.
"""

from __future__ import annotations

import gc
from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from leakwatch.checks.object_sizes import size_of
from leakwatch.model.heap import Paths
from leakwatch.probes.heap.paths import object_at
from leakwatch.report import HolderDetail, TypeGrowth
from leakwatch.support.masking import masked

MOST_ENTRIES, MOST_TYPES, MOST_DEPTH_SHOWN = 1000, 8, 4
# These keep it to about a second and 20 MiB, however large the container is.
MOST_OBJECTS, MOST_OBJECTS_IN_ENTRY = 100_000, 30_000

_CONTAINERS: tuple[Any, ...] = (list, deque, dict, set, frozenset, tuple)
_name_of = vars(type)["__name__"].__get__  # a metaclass cannot intercept this
_Found = list[tuple[Any, tuple[str, ...]]]  # objects, each with the types that it is inside


def growth_by_type(paths: list[Paths], detail: HolderDetail, calls: int) -> tuple[TypeGrowth, ...]:
    """There are several paths if holders are alike, such as a list in each env. One stands for all."""
    holder, per_call = object_at(paths[0]), detail.entries_per_step or 0
    container = holder if _container_type(holder) else _inner_container(holder, detail.length or 1)
    seen = {id(it): it for it in (holder, container)}
    newest = _newest_entries(container, min(int(per_call * calls / len(paths)), MOST_ENTRIES))
    entries = [_unseen_objects(each, seen) for each in newest if len(seen) < MOST_OBJECTS]
    # The older half is not counted. It has taken in what entries share, such as classes or the env.
    entries = entries[(len(entries) + 1) // 2 :]
    if None in entries:
        return ()
    counts, sizes, places = Counter[str](), Counter[str](), dict[str, tuple[str, ...]]()
    for item, inside in chain.from_iterable(filter(None, entries)):
        counts[name := _name_of(type(item))] += 1
        sizes[name] += size_of(item)
        if name not in places:
            places[name] = tuple(map(masked, inside))
    share = per_call / max(len(entries), 1)
    return tuple(
        TypeGrowth(masked(it), round(counts[it] * share, 6), round(size * share, 6), places[it])
        for it, size in sizes.most_common(MOST_TYPES)
    )


def _container_type(item: object) -> Any:
    return next((kind for kind in _CONTAINERS if issubclass(type(item), kind)), None)


def _length(item: object) -> int:
    return int(kind.__len__(item)) if (kind := _container_type(item)) else 0


def _inner_container(holder: object, length: int) -> object:
    """That of a queue or a cache, which is among its attributes or in its `__dict__`."""
    parts = gc.get_referents(holder)
    parts += gc.get_referents(*(it for it in parts if type(it) is dict and len(it) < length))
    return next((it for it in parts if _length(it) >= length), ())


def _newest_entries(container: Any, count: int) -> Sequence[tuple[object, ...]]:
    """The oldest of them first. Each is one object, or a dict's key and value."""
    if (kind := _container_type(container)) is dict:
        return list(islice(reversed(dict.items(container)), count))[::-1]
    items = getattr(kind, "__reversed__", kind.__iter__)(container)
    return list(islice(zip(items), count))[::-1]


def _unseen_objects(entry: tuple[object, ...], seen: dict[int, object]) -> _Found | None:
    """Those that an entry leads to, the nearest first, which it adds to `seen`. None if too many."""
    found: _Found = []

    def add(items: Any, inside: tuple[str, ...]) -> None:
        for item in items:
            if id(item) not in seen:
                seen[id(item)] = item
                found.append((item, inside[:MOST_DEPTH_SHOWN]))

    add(entry, ())
    for item, inside in found:  # which grows meanwhile
        if len(found) + _length(item) > MOST_OBJECTS_IN_ENTRY:
            return None
        # The collector is not told of a dict's keys if they are all strings.
        keys = list(dict.keys(item)) if _container_type(item) is dict else []
        add(gc.get_referents(item)[:MOST_OBJECTS_IN_ENTRY] + keys, (*inside, _name_of(type(item))))
    return found
