"""How Arrow's buffers are read. Their data lies in an allocator of Arrow's own, and not in malloc's blocks."""

from __future__ import annotations

import sys
from functools import cache

from leakwatch.probes.heap.layouts import is_loaded
from leakwatch.probes.heap.offsets import MARK, WORD_BYTES, BufferClass, find_word, read_word

_OBJECT_HEAD_WORDS = 2
_BUFFER_WORDS = 6  # of an `arrow::Buffer`, up to its capacity


def buffer_class() -> BufferClass | None:
    return _find_class() if is_loaded("pyarrow.lib") else None


@cache
def _find_class() -> BufferClass | None:
    arrow = sys.modules["pyarrow.lib"]
    # The default pool would reserve a gigabyte of addresses on its first use.
    example = arrow.allocate_buffer(MARK, arrow.system_memory_pool())
    # Cython's table of methods and a weak reference list may come before the `shared_ptr`.
    for index in range(_OBJECT_HEAD_WORDS, type(example).__basicsize__ // WORD_BYTES - 1):
        if native := read_word(id(example), index):
            try:
                data, size = (
                    find_word(it, native, _BUFFER_WORDS) for it in (example.address, MARK)
                )
            except ValueError:
                continue
            return BufferClass(read_word(native, 0), data, size)
    return None
