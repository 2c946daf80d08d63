"""Where the figures of native containers and arrays lie in their memory.

No offset is assumed. Each is found by making an object with a known figure and searching for that,
so a type whose layout has changed is left unread rather than misread.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import NamedTuple

# A length that no other word of an object is likely to hold.
MARK = 12347
WORD_BYTES = 8


class Kind(IntEnum):
    """The order is that of `LayoutKind` in heap.h."""

    PLAIN_VALUE = 0
    NDARRAY = 1
    BY_ROUTES = 2
    TYPED_ARRAY = 3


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
    identity: bytes = b""  # the native object behind it
    gradient_identity: bytes = b""
    dimensions: bytes = b""  # how many it has; the sizes of up to five are the words that follow
    element_type: bytes = b""  # in its lowest two bytes


class BufferClass(NamedTuple):
    """A C++ class whose objects own data in an allocator other than malloc."""

    table: int = 0  # the address of its table of virtual functions
    data: int = 0  # the word of an object that has the data's address
    size: int = 0  # and the one that has its size in bytes


class TensorFields(NamedTuple):
    """The words that lead from one of torch's tensors to all that it keeps."""

    table: int = 0  # the address of a `TensorImpl`'s table of virtual functions
    storage: int = 0  # these three are words of a `TensorImpl`
    autograd: int = 0
    python_object: int = 0
    data: int = 0  # of a `StorageImpl`
    gradient: int = 0  # these two are words of an `AutogradMeta`
    graph: int = 0
    edges: int = 0  # of a graph's node: its vector of the edges to the next nodes
    edge_words: int = 0  # the size of one edge


def read_word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + WORD_BYTES * index).value


def find_word(value: int, address: int, words: int) -> int:
    """The index of the first word that holds the value. Raises ValueError if there is none."""
    return [read_word(address, index) for index in range(words)].index(value)


def find_in(example: object, value: int = MARK) -> int:
    return find_word(value, id(example), type(example).__basicsize__ // WORD_BYTES)
