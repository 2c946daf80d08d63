"""The cheap figures of a process: all of them from inside, and the kernel's from outside."""

from __future__ import annotations

import os
import sys
import time
import tracemalloc
from collections.abc import Callable
from enum import IntEnum
from typing import Generic, TypeVar

from leakwatch.probes import gpu
from leakwatch.probes.allocators import read_malloc, read_small_objects
from leakwatch.probes.extension import AVAILABLE, native
from leakwatch.probes.procfs import count_descriptors, read_status
from leakwatch.readings import MIB
from leakwatch.report import Vitals

if sys.platform != "win32":
    import resource

# While the kernel's figures stand still, a rough reading uses the allocators' last ones this long.
REUSE_SECONDS = 30.0

_Figures = TypeVar("_Figures")


class Care(IntEnum):
    GLANCE = 0  # for one of many workers
    ROUGH = 1  # while nothing is known to grow
    EXACT = 2


def _stack_bytes() -> int:
    if sys.platform == "win32":
        return 0
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return 2 * MIB if limit == resource.RLIM_INFINITY else limit  # as pthread_create chooses


def descriptor_limit() -> int | None:
    if sys.platform == "win32":
        return None
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


class _Reused(Generic[_Figures]):
    """The allocators' figures are most of a reading's cost."""

    def __init__(self, read: Callable[[], _Figures]) -> None:
        self._read = read
        self._last: tuple[object, float, _Figures] | None = None

    def read(self, signs: object, may_reuse: bool) -> _Figures:
        """`signs` are cheaper figures that change when these grow."""
        now, last = time.monotonic(), self._last
        if not (may_reuse and last and last[0] == signs and now < last[1]):
            self._last = last = signs, now + REUSE_SECONDS, self._read()
        return last[2]


_malloc, _small_objects = _Reused(read_malloc), _Reused(read_small_objects)


def read_own(children: int | None = None, care: Care = Care.EXACT) -> Vitals:
    pid = os.getpid()
    status = read_status(pid)
    if status is None:
        raise OSError(f"cannot read the memory of process {pid}")
    # Small objects cannot grow far without more address space. malloc can, in what it has kept.
    small, blocks = _small_objects.read(status.data_bytes, care <= Care.ROUGH)
    malloc = _malloc.read((status.data_bytes, status.anonymous_bytes), care <= Care.GLANCE)
    heap: int = status.anonymous_bytes
    free = mappings = None
    if status.data_bytes:
        ours = native.reserved_bytes() if AVAILABLE else 0
        heaps = [each for each in (malloc, small) if each]
        heap = sum(each.used_bytes for each in heaps)
        free = sum(each.held_bytes for each in heaps) - heap
        reserved = sum(each.reserved_bytes for each in heaps)
        mappings = status.data_bytes - reserved - ours - status.threads * _stack_bytes()
        if len(heaps) < 2:  # the allocator without figures lies among the mappings
            heap, mappings = heap + mappings, None
    allocated, held = gpu.read()
    return Vitals(
        rss_bytes=status.rss_bytes,
        anonymous_bytes=status.anonymous_bytes,
        file_bytes=status.file_bytes,
        shared_bytes=status.shared_bytes,
        heap_bytes=heap - tracemalloc.get_tracemalloc_memory(),
        allocator_free_bytes=free,
        mapping_bytes=mappings,
        python_blocks=blocks,
        threads=status.threads,
        descriptors=count_descriptors(pid),
        children=children,
        gpu_allocated_bytes=allocated,
        gpu_reserved_bytes=held,
    )


def read_other(pid: int) -> Vitals | None:
    """From outside, the private address space is the nearest thing to the bytes in use."""
    status = read_status(pid)
    if status is None:
        return None
    return Vitals(
        rss_bytes=status.rss_bytes,
        anonymous_bytes=status.anonymous_bytes,
        file_bytes=status.file_bytes,
        shared_bytes=status.shared_bytes,
        heap_bytes=status.data_bytes or status.anonymous_bytes,
        threads=status.threads,
        descriptors=count_descriptors(pid),
    )
