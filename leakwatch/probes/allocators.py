"""What malloc and Python's allocator have handed out, and what they hold in all."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from leakwatch.probes import free_blocks
from leakwatch.support.extension import AVAILABLE, native


class Heap(NamedTuple):
    used_bytes: int
    held_bytes: int  # in use, plus free but not returned to the kernel
    reserved_bytes: int  # held, plus address space whose pages were returned


def _mallinfo(libc: ctypes.CDLL) -> Callable[[], Heap]:
    # Before glibc 2.33 there is only `mallinfo`, whose fields wrap at 4 GiB.
    wide = hasattr(libc, "mallinfo2")
    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"

    class Info(ctypes.Structure):
        _fields_ = tuple(
            (name, ctypes.c_size_t if wide else ctypes.c_uint) for name in names.split()
        )

    function = libc["mallinfo2" if wide else "mallinfo"]
    function.restype = Info

    last = Heap(0, 0, 0)

    def read() -> Heap:
        nonlocal last
        info = function()
        used, held = info.uordblks + info.hblkhd, info.arena + info.hblkhd
        if not wide:
            used, held = unwrapped(used, last.used_bytes), unwrapped(held, last.held_bytes)
        last = Heap(used, held, held)
        return last

    return read


def unwrapped(figure: int, last: int) -> int:
    """Undoes a 32-bit counter's wrap-around, by choosing the amount nearest to the last one."""
    nearest = last + (figure - last + 2**31) % 2**32 - 2**31
    return nearest if nearest >= 0 else nearest + 2**32


def _jemalloc(process: ctypes.CDLL) -> Callable[[], Heap]:
    def control(name: bytes, write: bool = False) -> int:
        value, size = ctypes.c_size_t(1), ctypes.c_size_t(8)
        new = (ctypes.byref(value), size) if write else (None, ctypes.c_size_t(0))
        process.mallctl(name, ctypes.byref(value), ctypes.byref(size), *new)
        return value.value

    def read() -> Heap:
        control(b"epoch", write=True)  # refreshes the figures
        mapped = control(b"stats.mapped")
        return Heap(control(b"stats.allocated"), mapped, mapped + control(b"stats.retained"))

    return read


def _tcmalloc(process: ctypes.CDLL) -> Callable[[], Heap]:
    def figure(name: bytes) -> int:
        value = ctypes.c_size_t()
        process.MallocExtension_GetNumericProperty(name, ctypes.byref(value))
        return value.value

    def read() -> Heap:
        size = figure(b"generic.heap_size")
        held = size - figure(b"tcmalloc.pageheap_unmapped_bytes")
        return Heap(figure(b"generic.current_allocated_bytes"), held, size)

    return read


@cache
def _malloc_reader() -> tuple[str, Callable[[], Heap]] | None:
    if sys.platform != "linux":
        return None
    process = ctypes.CDLL(None)
    for symbol, reader in (
        ("mallctl", _jemalloc),
        ("MallocExtension_GetNumericProperty", _tcmalloc),
        ("mallinfo", _mallinfo),
    ):
        if hasattr(process, symbol) and (symbol == "mallinfo" or reader(process)().used_bytes):
            return symbol, reader(process)
    return None


def read_malloc() -> Heap | None:
    reader = _malloc_reader()
    heap = reader and reader[1]()
    return heap if heap and heap.used_bytes else None  # 0 if glibc's malloc is replaced


def is_malloc_glibcs() -> bool:
    reader = _malloc_reader()
    return reader is not None and reader[0] == "mallinfo"


def is_malloc_slow_to_read() -> bool:
    return is_malloc_glibcs() and free_blocks.are_many()


_SMALL_OBJECTS = re.compile(rb"bytes/arena += *([\d,]+)\s+# bytes in allocated blocks += *([\d,]+)")
_SIZE_CLASS = re.compile(rb"^ *\d+ +\d+ +\d+ +(\d+) +\d+$", re.MULTILINE)


def read_small_objects() -> tuple[Heap | None, int]:
    """pymalloc's figures, if they are available, and its count of blocks."""
    text = native.small_object_stats() if AVAILABLE else None
    match = text and _SMALL_OBJECTS.search(text)
    if not (text and match):
        return None, sys.getallocatedblocks()
    held, used = (int(group.replace(b",", b"")) for group in match.groups())
    return Heap(used, held, held), sum(map(int, _SIZE_CLASS.findall(text)))
