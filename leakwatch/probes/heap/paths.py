"""Follows paths through the live heap, each time within one C call."""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from leakwatch.libraries.library import ShellCache
from leakwatch.model.heap import Link, LiveObject, Members, Paths
from leakwatch.probes import code, ipython_shell
from leakwatch.probes.devices import jax_arrays, tensorflow_arrays
from leakwatch.probes.heap import torch_tensors
from leakwatch.probes.heap.layouts import layouts
from leakwatch.support.extension import native

MOST_ARRAYS_ASKED = 64
# For the types of array whose size only their library knows.
_ASK_SIZE = {name: it.ask_size for it in (jax_arrays, tensorflow_arrays) for name in it.TYPES}


def _follow(paths: Paths, *question: Callable[[Any], Any]) -> Any:
    roots = [root[:5] for root in paths.roots]
    steps = [
        (
            it.parent,
            it.position,
            it.address,
            it.type.address,
            it.is_settings or it.type.role == "other",
        )
        for it in paths.steps
    ]
    return native.follow(sys.modules, layouts(), roots, steps, *question)


def follow(paths: Paths) -> list[LiveObject | None]:
    """For each step, what it leads to now."""
    cache_of = ipython_shell.shell_cache_finder()
    return [row and _seen(cache_of(row[0], row[1][1]), *row) for row in _follow(paths)]


def _seen(
    cache: ShellCache | None, address: int, link: tuple[int, object], *figures: Any
) -> LiveObject:
    *sizes, data_address, on_device, has_graph, function, members, elements = figures
    element_type, shape = _elements(*elements)
    length, capacity, buffer_bytes = (None if size < 0 else size for size in sizes)
    return LiveObject(
        *(address, Link(link[0]), link[1], length, capacity, buffer_bytes),
        *(data_address, bool(on_device), bool(has_graph)),
        function=function[1] if function and code.is_users(function[0]) else "",
        members=members and Members(*members),
        shell_cache=cache,
        element_type=element_type,
        shape=shape,
    )


def _elements(kind: str | int | None, sizes: bytes | None) -> tuple[str | None, Any]:
    """A tensor has its type's number, and an array the name."""
    shape = None if sizes is None else struct.unpack(f"{len(sizes) // 8}q", sizes)
    if not isinstance(kind, int):
        return kind, shape
    known = torch_tensors.shape_of(shape or (), kind)
    return (known.dtype, known.sizes) if known else (None, None)


def follow_and_ask_arrays(paths: Paths) -> list[LiveObject | None]:
    """As `follow`, with the sizes of a few arrays whose library must be asked."""
    look = follow(paths)
    unsized = [at for at, step in enumerate(paths.steps) if step.type.is_unsized]
    for at in unsized[:MOST_ARRAYS_ASKED]:
        if (seen := look[at]) and (answer := ask_array(paths.leading_to(at))):
            look[at] = replace(seen, buffer_bytes=answer[0], on_device=answer[1])
    return look


def ask_array(path: Paths) -> tuple[int, bool] | None:
    """The bytes of the array at a path's end, and whether it is on a device."""
    name = path.steps[-1].type.lineage[0]
    module, _, kind = name.rpartition(".")
    base = getattr(sys.modules.get(module), kind, None)
    if base is None or name not in _ASK_SIZE:  # a subclass may be the user's
        return None
    try:
        return _ASK_SIZE[name](base, partial(_follow, path))  # type: ignore[no-any-return]
    except (RuntimeError, TypeError):  # deleted, donated, or gone since the copy
        return None


def count_graph_nodes(path: Paths) -> int | None:
    """The size of the autograd graph of the tensor at a path's end."""
    return torch_tensors.count_graph_nodes(partial(_follow, path))


def total_length(ways: list[Paths]) -> int | None:
    """Of the containers at the ends of these paths, unless one of them is gone."""
    ends = [follow(way)[-1] for way in ways]
    lengths = [seen.length for seen in ends if seen and seen.length is not None]
    return sum(lengths) if len(lengths) == len(ways) else None


def object_at(path: Paths) -> object:
    """The live object, or None. Holding it is safe only in a check, while the program waits."""
    return _follow(path, lambda found: found)


@cache
def _mincore() -> tuple[Any, Any]:
    """With the type of its result. Made once, since a dropped ctypes type is garbage to collect."""
    return ctypes.PyDLL(None).mincore, ctypes.c_char * 64


def resident_bytes(address: int, size: int) -> int | None:
    """How much of a buffer has been written, judged from up to 65,536 of its pages."""
    if not address:
        return None
    mincore, page_flags = _mincore()
    page, flags = mmap.PAGESIZE, page_flags()
    run = len(flags)
    first, pages = -(-address // page), size // page - 1
    stride = max(run, pages // 1024)
    resident = asked = 0
    for start in range(0, pages, stride):
        count = min(run, pages - start)
        if mincore(ctypes.c_void_p((first + start) * page), ctypes.c_size_t(count * page), flags):
            return None
        resident, asked = resident + count - flags.raw[:count].count(0), asked + count
    return size * resident // asked if asked else None
