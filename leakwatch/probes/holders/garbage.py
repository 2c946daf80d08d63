"""Finds the cycles that the collector would free, without running it."""

from __future__ import annotations

import gc
import sys
from collections.abc import Generator, Sequence
from operator import is_not
from typing import Any

from leakwatch.probes.census import tracked_objects

MOST_OBJECTS = 300_000
_CHUNK = 5000


def find_garbage(reached_ids: Sequence[int]) -> Generator[None, None, list[object]]:
    """Of the objects that a complete walk did not reach, those held only by each other."""
    reached: set[int] = set()
    for start in range(0, len(reached_ids), _CHUNK):
        reached.update(reached_ids[start : start + _CHUNK])
        yield
    pending = tracked_objects(is_not, tuple)
    objects: list[Any] = []
    while pending and len(objects) < MOST_OBJECTS:
        objects += [obj for obj in pending[-_CHUNK:] if id(obj) not in reached]
        del pending[-_CHUNK:]
        yield
    pending.clear()  # it is among its own entries

    # The collector's own test: an object with more references than come from the set is alive.
    index = {id(obj): at for at, obj in enumerate(objects)}
    inward = [0] * len(objects)
    at = 0
    while at < len(objects):
        _count_references(objects[at], objects, index, inward, reached)
        if (at := at + 1) % _CHUNK == 0:
            yield
    objects.append([])
    *counts, ours = map(sys.getrefcount, objects)
    del objects[-1]
    alive = [count - ours > inside for count, inside in zip(counts, inward, strict=True)]
    spreading = [at for at, is_alive in enumerate(alive) if is_alive]
    for done, at in enumerate(spreading):
        for key in map(id, gc.get_referents(objects[at])):
            if key in index and not alive[index[key]]:
                alive[index[key]] = True
                spreading.append(index[key])
        if done % _CHUNK == 0:
            yield
    garbage = [obj for obj, is_alive in zip(objects, alive, strict=True) if not is_alive]
    objects.clear()  # our own frames and iterators are among them, and make it a cycle
    return garbage


def _count_references(
    obj: object, objects: list[Any], index: dict[int, int], inward: list[int], reached: set[int]
) -> None:
    for child in gc.get_referents(obj):
        key = id(child)
        # A tuple that another object refers to is whole.
        if type(child) is tuple and key not in index and key not in reached:
            index[key] = len(objects)
            objects.append(child)
            inward.append(0)
        if key in index:
            inward[index[key]] += 1
