"""The layouts of the native containers and arrays that the copy of the heap reads."""

from __future__ import annotations

import _queue
import array
import collections
import contextlib
import ctypes
import functools
import gc
import io
import mmap
import sys
import types
from collections.abc import Callable, Iterator

from leakwatch.probes.heap import numpy_arrays, torch_tensors
from leakwatch.probes.heap.offsets import MARK, Kind, Layout, find_in

_LENGTH = 2  # the word after an object's header: `ob_size`, or a dict's `ma_used`


def _deque() -> Iterator[Layout]:
    ring = collections.deque[None](maxlen=MARK)
    yield Layout(type(ring), length=bytes([_LENGTH]), capacity=bytes([find_in(ring)]))


def _lru_cache() -> Iterator[Layout]:
    cached = functools.lru_cache(MARK)(abs)
    cached(0)
    (entries,) = (
        each for each in gc.get_referents(cached) if type(each) is dict and len(each) == 1
    )
    length = bytes([find_in(cached, id(entries)), _LENGTH])
    yield Layout(type(cached), length=length, capacity=bytes([find_in(cached)]))


def _simple_queue() -> Iterator[Layout]:
    """Before Python 3.13 it has a list, which is seen as any other is."""
    waiting = _queue.SimpleQueue[int]()
    for number in range(-2, 77):
        waiting.put(number)
    waiting.get(), waiting.get()
    yield Layout(type(waiting), length=bytes([find_in(waiting, 77)]))


def _buffers() -> Iterator[Layout]:
    yield Layout(array.array, Kind.TYPED_ARRAY, length=bytes([_LENGTH]))
    text, stream = io.StringIO(" " * MARK), io.BytesIO(content := bytes(MARK))
    yield Layout(type(text), size=bytes([find_in(text)]))
    # With its address, the `bytes` inside counts once even where the collector is shown it too.
    data = find_in(stream, id(content))
    yield Layout(type(stream), size=bytes([find_in(stream)]), data=bytes([data]))
    with mmap.mmap(-1, MARK, mmap.MAP_PRIVATE) as mapping:
        for example in (bytearray(MARK), mapping):
            data = find_in(example, ctypes.addressof(ctypes.c_char.from_buffer(example)))
            yield Layout(type(example), size=bytes([find_in(example)]), data=bytes([data]))


_VALUES = (int, float, complex, str, bytes, range, types.NoneType, types.CodeType)
# Each with a module that shows its library to be imported, and not just a lazy stand-in.
_FINDERS: dict[Callable[[], Iterator[Layout]], str] = {
    **dict.fromkeys((_deque, _lru_cache, _simple_queue, _buffers), "sys"),
    numpy_arrays.find_layouts: numpy_arrays.LOADED_WITH,
    torch_tensors.find_layouts: torch_tensors.LOADED_WITH,
}


def is_loaded(name: str) -> bool:
    """Whether a module is imported, and its package has finished importing."""
    if name not in sys.modules:
        return False
    spec = getattr(sys.modules.get(name.partition(".")[0]), "__spec__", None)
    return not getattr(spec, "_initializing", False)


@functools.cache
def _found_by(finder: Callable[[], Iterator[Layout]]) -> list[Layout]:
    found: list[Layout] = []
    with contextlib.suppress(ValueError):  # a figure is not where it was looked for
        found.extend(finder())
    return found


def layouts(with_gradients: bool = False) -> list[Layout]:
    """A backward pass replaces gradients without the GIL, so they are read only after a failure."""
    known = [Layout(base, Kind.PLAIN_VALUE) for base in _VALUES]
    for finder, module in _FINDERS.items():
        known += _found_by(finder) if is_loaded(module) else ()
    if with_gradients:
        return known
    return [
        it._replace(gradient_data=b"", gradient_size=b"", gradient_identity=b"") for it in known
    ]
