"""Estimates how many free blocks glibc's malloc has, without asking it.

`mallinfo` visits every free block with the arena locked, which stalls each thread that allocates:
0.2 s for a million. So before calling it, we count the free blocks in a few windows of the heap.
"""

from __future__ import annotations

import ctypes
import os
import random
import re
from functools import lru_cache

from leakwatch.model.readings import KIB, MIB
from leakwatch.probes.procfs import read_status
from leakwatch.support.files import opener, read_bytes

# `mallinfo` takes about 30 ms for this many.
MOST_FREE_BLOCKS = 150_000
# One window is read in each stride, so each free block found represents 8,192.
WINDOW_BYTES, STRIDE_BYTES = KIB, 8 * MIB

# The main arena is [heap]. The others are anonymous mappings that start at a multiple of 64 MiB.
_ARENA = re.compile(
    rb"(?m)^(?:(\w+)-(\w+) rw-p .* \[heap\]|(\w+[048c]0{6})-(\w+) rw-p 0+ 00:00 0 *)$"
)
# A free block has its size, with the "previous block in use" flag, and then links to its neighbours
# in the bin (see "malloc_chunk details" in glibc's malloc.c). Blocks are aligned to 16 bytes, so
# the pattern advances 16 at a time. Its last alternative consumes the rest of the window.
_FREE_BLOCK = re.compile(
    rb"(?s)(?:.{16})*?.{8}(?=[%b]...\0{4}(.{5}[^\0]\0\0|.{4}\0{4}).{6}\0\0).{8}|.+"
    % re.escape(bytes(size + flags for size in range(0, 256, 16) for flags in (1, 5)))
)
# Made once, since each ctypes array type is garbage that the program's collector must clear.
_Window = ctypes.c_char * (WINDOW_BYTES + 16)
_random = random.Random()  # so that the program's seed is left alone


@lru_cache(maxsize=1)
def _arenas(pid: int, strides: int) -> list[range]:
    """The arenas' address ranges. The arguments only refresh the cache, after a fork or a size change."""
    found = (filter(None, match) for match in _ARENA.findall(read_bytes("/proc/self/maps")))
    return [range(*(int(end, 16) for end in ends)) for ends in found]


def are_many() -> bool:
    status = read_status(os.getpid())
    arenas = _arenas(os.getpid(), ((status and status.data_bytes) or 0) // STRIDE_BYTES)
    try:  # reading this file cannot crash, unlike following a pointer
        memory = opener("/proc/self/mem", os.O_RDONLY)
    except OSError:  # the process is not dumpable
        return False
    try:
        found = 0
        for arena in arenas:
            for start in arena[_random.randrange(STRIDE_BYTES // 16) * 16 :: STRIDE_BYTES]:
                found += _count_in_window(memory, start)
                if found * STRIDE_BYTES // WINDOW_BYTES > MOST_FREE_BLOCKS:
                    return True
        return False
    finally:
        os.close(memory)


def _count_in_window(memory: int, start: int) -> int:
    """Counts free blocks. A candidate is free if the next block in its bin links back to it."""
    return sum(
        _read(memory, int.from_bytes(match[1], "little") + 24, 8)
        == (start + match.end() - 16).to_bytes(8, "little")
        for match in _FREE_BLOCK.finditer(_read(memory, start, WINDOW_BYTES + 16))
        if match[1]
    )


@lru_cache(maxsize=1)
def _pread() -> ctypes._NamedFuncPointer:
    """A `pread` that keeps the GIL, since getting it back from a busy thread takes 5 ms each time."""
    function = ctypes.PyDLL(None).pread
    function.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long
    return function


def _read(memory: int, address: int, size: int) -> bytes:
    """Reads this process's memory, giving zeros where nothing is mapped."""
    buffer = _Window()
    _pread()(memory, buffer, size, address)
    return buffer.raw[:size]
