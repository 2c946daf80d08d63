"""Follows paths through the live heap, each time within one C call."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from leakwatch.libraries.library import ShellCache
from leakwatch.model.heap import MOST_GRAPH_NODES, Link, Members, Paths, Seen
from leakwatch.probes import code, ipython_shell
from leakwatch.probes.heap.layouts import layouts
from leakwatch.probes.heap.object_types import JAX_ARRAYS, TENSORFLOW_TENSORS
from leakwatch.support.extension import native


def _follow(paths: Paths, *question: Callable[[Any], Any]) -> Any:
    roots = [root[:5] for root in paths.roots]
    steps = [
        (step.parent, step.position, step.address, step.type.address, step.type.role == "other")
        for step in paths.steps
    ]
    return native.follow(sys.modules, layouts(), roots, steps, *question)


def follow(paths: Paths) -> list[Seen | None]:
    """For each step, what it leads to now."""
    keeper_of = ipython_shell.shell_cache_finder()
    return [row and _seen(keeper_of(row[0], row[1][1]), *row) for row in _follow(paths)]


def _seen(keeper: ShellCache | None, address: int, link: tuple[int, object], *figures: Any) -> Seen:
    *sizes, data_address, on_device, has_graph, function, members = figures
    length, capacity, buffer_bytes = (None if size < 0 else size for size in sizes)
    return Seen(
        *(address, Link(link[0]), link[1], length, capacity, buffer_bytes),
        *(data_address, bool(on_device), bool(has_graph)),
        function=function[1] if function and code.is_users(function[0]) else "",
        members=members and Members(*members),
        keeper=keeper,
    )


def count_graph_nodes(path: Paths) -> int | None:
    """The size of the autograd graph of the tensor at a path's end, up to `MOST_GRAPH_NODES`."""
    torch = sys.modules["torch"]
    # A subclass's __torch_function__ is the user's code. The guard is for this thread alone.
    with torch._C.DisableTorchFunction():
        getter = torch.Tensor.__base__.grad_fn.__get__
        try:
            return _follow(path, partial(native.count_graph_nodes, getter, MOST_GRAPH_NODES))  # type: ignore[no-any-return]
        except RuntimeError:  # a view that was changed in place where that is forbidden
            return None


def ask_array(path: Paths) -> tuple[int, bool] | None:
    """The bytes of the TensorFlow or JAX array at a path's end, and whether it is on a device."""
    name = path.steps[-1].type.lineage[0]
    module, _, kind = name.rpartition(".")
    base = getattr(sys.modules.get(module), kind, None)
    if base is None or name not in TENSORFLOW_TENSORS + JAX_ARRAYS:  # a subclass may be the user's
        return None
    try:
        if name in TENSORFLOW_TENSORS:
            questions = (base._num_elements, base._datatype_enum, base.device.__get__)
            count, number, device = (_follow(path, question) for question in questions)
            return count * sys.modules["tensorflow"].as_dtype(number).size, "CPU" not in device
        return int(_follow(path, base.on_device_size_in_bytes)), _follow(
            path, base.platform
        ) != "cpu"
    except (RuntimeError, TypeError):  # deleted, donated, or gone since the copy
        return None


# Made once, since ctypes' types are garbage for the program's collector when they are dropped.
_PageFlags, _mincore = ctypes.c_char * 64, ctypes.PyDLL(None).mincore


def resident_bytes(address: int, size: int) -> int | None:
    """How much of a buffer has been written, judged from up to 65,536 of its pages."""
    if not address:
        return None
    page, flags = mmap.PAGESIZE, _PageFlags()
    run = len(flags)
    first, pages = -(-address // page), size // page - 1
    stride = max(run, pages // 1024)
    resident = asked = 0
    for start in range(0, pages, stride):
        count = min(run, pages - start)
        if _mincore(ctypes.c_void_p((first + start) * page), ctypes.c_size_t(count * page), flags):
            return None
        resident, asked = resident + count - flags.raw[:count].count(0), asked + count
    return size * resident // asked if asked else None
