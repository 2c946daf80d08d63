"""Estimates how many free blocks glibc's malloc has, without asking it.

`mallinfo` visits every one of them with the arena locked, which holds up each thread that allocates:
0.2 s for a million. So a few windows of the heap are read first, and the free blocks in them counted.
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
# One window is read in each stride, so a free block that is found stands for 8,192.
WINDOW_BYTES, STRIDE_BYTES = KIB, 8 * MIB

# The main arena is the heap. Each other is anonymous memory that starts at a multiple of 64 MiB.
_ARENA = re.compile(
    rb"(?m)^(?:(\w+)-(\w+) rw-p .* \[heap\]|(\w+[048c]0{6})-(\w+) rw-p 0+ 00:00 0 *)$"
)
# A free block has its size, with the flag that the block before it is in use, and then links to the
# next and the last in its bin ("malloc_chunk details" in glibc's malloc.c).
# Blocks start at multiples of 16 bytes, so it goes along in such steps, and then takes what is left.
_FREE_BLOCK = re.compile(
    rb"(?s)(?:.{16})*?.{8}(?=[%b]...\0{4}(.{5}[^\0]\0\0|.{4}\0{4}).{6}\0\0).{8}|.+"
    % re.escape(bytes(size + flags for size in range(0, 256, 16) for flags in (1, 5)))
)
# Kept, since a type that ctypes makes for one use is garbage for the program's collector.
_Window = ctypes.c_char * (WINDOW_BYTES + 16)
_random = random.Random()  # never the global one


@lru_cache(maxsize=1)
def _arenas(pid: int, strides: int) -> list[range]:
    """Read again when the process's size has changed by a stride."""
    found = (filter(None, match) for match in _ARENA.findall(read_bytes("/proc/self/maps")))
    return [range(*(int(end, 16) for end in ends)) for ends in found]


def are_many() -> bool:
    status = read_status(os.getpid())
    arenas = _arenas(os.getpid(), ((status and status.data_bytes) or 0) // STRIDE_BYTES)
    try:  # reading this cannot crash, as a pointer could
        memory = opener("/proc/self/mem", os.O_RDONLY)
    except OSError:  # a process that may not be dumped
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
    """A block is free if the next in its bin links back to it."""
    return sum(
        _read(memory, int.from_bytes(match[1], "little") + 24, 8)
        == (start + match.end() - 16).to_bytes(8, "little")
        for match in _FREE_BLOCK.finditer(_read(memory, start, WINDOW_BYTES + 16))
        if match[1]
    )


@lru_cache(maxsize=1)
def _pread() -> ctypes._NamedFuncPointer:
    """Called with the GIL: getting it back from a busy thread takes 5 ms each time."""
    function = ctypes.PyDLL(None).pread
    function.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long
    return function


def _read(memory: int, address: int, size: int) -> bytes:
    """Zeros where nothing is mapped."""
    buffer = _Window()
    _pread()(memory, buffer, size, address)
    return buffer.raw[:size]
