"""Where the figures of native containers and arrays lie in their memory.

No offset is assumed. Each is found by making an object with a known figure and searching for that,
so a type whose layout has changed is left unread rather than misread.
"""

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
from enum import IntEnum
from typing import NamedTuple

# A length that no other word of an object is likely to hold.
_MARK = 12347
_WORD = 8
_LENGTH = 2  # the word after an object's header: `ob_size`, or a dict's `ma_used`
# c10::DataPtr is the data, a context with its deleter, and then the device's type, 0 for CPU.
_DEVICE_AFTER_DATA = 3
_AUTOGRAD_WORDS = 20  # of a tensor's AutogradMeta, which has `requires_grad_` among them


class Kind(IntEnum):
    """The order is that of `LayoutKind` in heap.h."""

    PLAIN_VALUE = 0
    NUMPY_ARRAY = 1
    BY_ROUTES = 2


class Layout(NamedTuple):
    """A route is a word of the object, then a word of what that points to, and so on."""

    base: type
    kind: Kind = Kind.BY_ROUTES
    length: bytes = b""
    capacity: bytes = b""  # negative if it has none
    size: bytes = b""  # of its buffer, in bytes
    data: bytes = b""  # the buffer's address
    storage: bytes = b""  # an address that is the same for all that share the buffer
    device: bytes = b""  # its lowest byte is 0 for the host, and its next is the device's index
    graph: bytes = b""  # 0 unless it has an autograd graph
    trainable: bytes = b""  # its lowest byte is 0 unless it requires a gradient
    gradient_data: bytes = b""  # as `data` and `size`, of its gradient
    gradient_size: bytes = b""


def _word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + _WORD * index).value


def _find(value: int, address: int, words: int) -> int:
    """The index of the first word that holds the value. Raises ValueError if there is none."""
    return [_word(address, index) for index in range(words)].index(value)


def _find_in(example: object, value: int = _MARK) -> int:
    return _find(value, id(example), type(example).__basicsize__ // _WORD)


def _deque() -> Iterator[Layout]:
    ring = collections.deque[None](maxlen=_MARK)
    yield Layout(type(ring), length=bytes([_LENGTH]), capacity=bytes([_find_in(ring)]))


def _lru_cache() -> Iterator[Layout]:
    cached = functools.lru_cache(_MARK)(abs)
    cached(0)
    (entries,) = (
        each for each in gc.get_referents(cached) if type(each) is dict and len(each) == 1
    )
    length = bytes([_find_in(cached, id(entries)), _LENGTH])
    yield Layout(type(cached), length=length, capacity=bytes([_find_in(cached)]))


def _simple_queue() -> Iterator[Layout]:
    """Before Python 3.13 it has a list, which is seen as any other is."""
    waiting = _queue.SimpleQueue[int]()
    for number in range(-2, 77):
        waiting.put(number)
    waiting.get(), waiting.get()
    yield Layout(type(waiting), length=bytes([_find_in(waiting, 77)]))


def _buffers() -> Iterator[Layout]:
    yield Layout(array.array, length=bytes([_LENGTH]))
    for example in (bytearray(_MARK), io.BytesIO(bytes(_MARK)), io.StringIO(" " * _MARK)):
        yield Layout(type(example), size=bytes([_find_in(example)]))
    with mmap.mmap(-1, _MARK, mmap.MAP_PRIVATE) as mapping:
        yield Layout(type(mapping), size=bytes([_find_in(mapping)]))


def _numpy() -> Iterator[Layout]:
    numpy = sys.modules["numpy"]
    yield Layout(numpy.generic, Kind.PLAIN_VALUE)
    whole = numpy.empty(2, object)
    view = whole[1:]
    known = (view.__array_interface__["data"][0], id(whole), id(view.dtype))
    if [_find_in(view, value) for value in known] == [2, 6, 7]:  # `Array` in objects.c
        yield Layout(numpy.ndarray, Kind.NUMPY_ARRAY)


def _torch() -> Iterator[Layout]:
    """Asking a tensor for its storage would make it one more Python object, for good."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        plain, meta = (torch.empty(_MARK, dtype=torch.uint8, device=d) for d in ("cpu", "meta"))
        leaf = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
        result, storage = leaf.neg(), plain.untyped_storage()
        leaf.grad = torch.empty_like(leaf)
    tensor = _find_in(plain, plain._cdata)
    to_storage = [tensor, _find(storage._cdata, plain._cdata, 8)]
    data, size = (_find(value, storage._cdata, 9) for value in (storage.data_ptr(), _MARK))
    device = data + _DEVICE_AFTER_DATA
    autograd = to_storage[1] + 1  # TensorImpl's `autograd_meta_` follows its `storage_`
    on_host, on_meta = [
        _word(each.untyped_storage()._cdata, device) % 256 for each in (plain, meta)
    ]
    if on_host or not on_meta or _word(plain._cdata, autograd) or not _word(leaf._cdata, autograd):
        return
    node, meta_of_leaf = result.grad_fn, _word(leaf._cdata, autograd)
    graph = _find(_word(id(node), 2), _word(result._cdata, autograd), 12)
    to_gradient = [tensor, autograd, _find(leaf.grad._cdata, meta_of_leaf, 12), to_storage[1]]
    before = [_word(meta_of_leaf, index) % 256 for index in range(_AUTOGRAD_WORDS)]
    leaf.requires_grad = False
    changes = [byte - _word(meta_of_leaf, index) % 256 for index, byte in enumerate(before)]
    yield Layout(
        torch.Tensor.__base__,
        size=bytes([*to_storage, size]),
        data=bytes([*to_storage, data]),
        storage=bytes(to_storage),
        device=bytes([*to_storage, device]),
        graph=bytes([tensor, autograd, graph]),
        trainable=bytes([tensor, autograd, changes.index(1)]),
        gradient_data=bytes([*to_gradient, data]),
        gradient_size=bytes([*to_gradient, size]),
    )


_VALUES = (int, float, complex, str, bytes, range, types.NoneType, types.CodeType)
# Each with a module that its library has only once that is really being imported.
_FINDERS: dict[Callable[[], Iterator[Layout]], str] = {
    **dict.fromkeys((_deque, _lru_cache, _simple_queue, _buffers), "sys"),
    _numpy: "numpy.linalg",
    _torch: "torch.autograd",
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
    """Autograd replaces gradients without the GIL, so they are read only once it has failed."""
    known = [Layout(base, Kind.PLAIN_VALUE) for base in _VALUES]
    for finder, module in _FINDERS.items():
        known += _found_by(finder) if is_loaded(module) else ()
    if with_gradients:
        return known
    return [each._replace(gradient_data=b"", gradient_size=b"") for each in known]
