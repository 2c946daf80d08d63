"""Finds what points to native blocks, and names it. `native/scan.c` does the search."""

from __future__ import annotations

import mmap
import os
import re
import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

from leakwatch.model.heap import HeapCopy, ObjectType
from leakwatch.model.readings import Keeper, KeeperKind
from leakwatch.model.usage import NativeWeights
from leakwatch.probes import packages, symbols
from leakwatch.probes.demangling import readable
from leakwatch.probes.heap import pyarrow_buffers, torch_graphs, torch_tensors
from leakwatch.probes.heap.offsets import BufferClass, TensorFields
from leakwatch.probes.pages import PageTable
from leakwatch.probes.spare_memory import spare_bytes
from leakwatch.support.extension import native
from leakwatch.support.files import read_bytes

# The program is not paused for a scan. One that takes more CPU time than this gives no block up for lost.
SCAN_SECONDS = 3.0
# As in copy.c, which lists no more.
MOST_HANDLES = 2**17

_ANSWER = struct.Struct("QQ16Q")
_ALL_BITS = 2**64 - 1


def find_keepers(
    copy: HeapCopy,
    most_bytes: int,
    sizes: Mapping[int, int],
    handles: Iterable[tuple[int, int]],
    left_out: Iterable[int] = (),
) -> dict[int, Keeper]:
    """`sizes` has the blocks that are sought, by address. `handles` are those of the copy that count."""
    addresses, was_swapped = sorted(sizes), _has_swapped_pages()
    answers = _scan(copy, most_bytes, sizes, handles, left_out)
    named: dict[tuple[int, ...], Keeper] = {}
    keepers: dict[int, Keeper] = {}
    for address, answer in zip(addresses, _ANSWER.iter_unpack(answers), strict=True):
        keepers[address] = named[answer] = named.get(answer) or _keeper(*answer)
    has_all_handles = copy.is_whole and len(copy.handles) < 2 * MOST_HANDLES
    if has_all_handles and not (was_swapped or _has_swapped_pages()):
        return keepers
    unknown = Keeper(KeeperKind.OTHER_MEMORY)
    return {at: unknown if it.kind is KeeperKind.NOTHING else it for at, it in keepers.items()}


def weigh_native(
    copy: HeapCopy,
    most_bytes: int,
    sizes: Mapping[int, int],
    left_out: Iterable[int],
    pages: PageTable,
) -> NativeWeights:
    """Gives each of malloc's blocks that the copy has not counted to the nearest object or variable.

    `sizes` has the blocks whose keepers are wanted, by address.
    """
    by_node = memoryview(mmap.mmap(-1, 4 * len(copy.types) + 4, mmap.MAP_PRIVATE)).cast("f")[:-1]
    handles = zip(copy.handles[::2], copy.handles[1::2], strict=True)
    owned = [it for it in handles if copy.object_types[copy.types[it[1]]].is_instance]
    array_kinds = bytes(map(_array_kind, copy.object_types))
    buffer_class = pyarrow_buffers.buffer_class() or BufferClass()
    tensor_fields = torch_graphs.tensor_fields() or TensorFields()
    weighing = (pages.buffers, copy.own_buffers, by_node, array_kinds, buffer_class, tensor_fields)
    answers, variables, free_bytes, is_whole = _scan(
        copy, most_bytes, sizes, owned, left_out, weighing
    )
    by_library = Counter[str]()
    for inverted, size in struct.iter_unpack("QQ", variables):
        if size:
            by_library[_library_of(inverted ^ _ALL_BITS)] += size
    keepers = {
        address: root if kind == KeeperKind.PYTHON_OBJECT else _library_of(root)
        for address, (kind, root, *_) in zip(
            sorted(sizes), _ANSWER.iter_unpack(answers), strict=True
        )
        if kind in (KeeperKind.PYTHON_OBJECT, KeeperKind.VARIABLE)
    }
    return NativeWeights(by_node, by_library, keepers, free_bytes, is_whole)


def _array_kind(kind: ObjectType) -> int:
    """0 for no array, 1 for one whose data only the scan can find, and 2 for a tensor of torch's."""
    return int(kind.is_unsized) if set(torch_tensors.TYPES).isdisjoint(kind.lineage) else 2


def _library_of(variable: int) -> str:
    path = symbols.path_at(variable + 1)
    package, name = packages.of_file(path), os.path.basename(path)
    return package.name if package else "Python" if symbols.is_runtime(name) else name


def _scan(
    copy: HeapCopy,
    most_bytes: int,
    sizes: Mapping[int, int],
    handles: Iterable[tuple[int, int]],
    left_out: Iterable[int],
    *weighing: Any,
) -> Any:
    nodes = array("Q", copy.addresses.tobytes())
    for node in left_out:
        nodes[node] = 0
    return native.scan_pointers(
        b"/proc/self/maps",
        array("Q", chain.from_iterable((it ^ _ALL_BITS, sizes[it]) for it in sorted(sizes))),
        array("Q", chain.from_iterable(handles)),
        memoryview(nodes),
        array("I", map(_size_as_owner, copy.object_types, copy.instance_sizes)),
        SCAN_SECONDS,
        min(most_bytes, spare_bytes()),
        *weighing,
    )


def _has_swapped_pages() -> bool:
    """The scan leaves those where they are, and so misses the pointers in them."""
    return bool(re.search(rb"\nVmSwap:\s+[1-9]", read_bytes("/proc/self/status")))


def _size_as_owner(kind: ObjectType, size: int) -> int:
    """Python's own containers and classes own no library's memory, but their spare room has stale
    pointers. A weak reference keeps nothing, and the copy has counted a stream's text."""
    is_weak = any(name.startswith("weakref.") for name in kind.lineage)
    is_array = kind.role == "buffer" and not any(name.startswith("_io.") for name in kind.lineage)
    return size * ((kind.is_instance or kind.owns_native or is_array) and not is_weak)


def _keeper(kind: int, root: int, *objects: int) -> Keeper:
    named = zip(objects[::2], map(_class_of, objects[1::2]), strict=True)
    keeper = Keeper(KeeperKind(kind), objects=tuple(each for each in named if each[1]))
    if keeper.kind is KeeperKind.PYTHON_OBJECT:
        return keeper._replace(node=root)
    if keeper.kind is not KeeperKind.VARIABLE:
        return keeper
    path = symbols.path_at(root + 1)
    # The interpreter and the C runtime point to much that is not theirs, such as each thread's storage.
    if not path or symbols.is_runtime(os.path.basename(path)):
        return keeper._replace(kind=KeeperKind.OTHER_MEMORY)
    return keeper._replace(variable=root, package=packages.of_file(path))


@lru_cache(maxsize=1024)
def _class_of(table: int) -> str:
    """The C++ class that has this table of virtual functions, which even a stripped library tells.

    By the Itanium ABI, the word before the table points to a `type_info`, whose second word points
    to the mangled name. The standard library's classes say nothing of whose memory it is.
    """
    text = table and native.read_own_memory(_word_at(_word_at(table - 8) + 8), 1024)
    mangled, is_ended, _ = (text or b"").partition(b"\0")
    if not (is_ended and mangled.isascii()):
        return ""
    symbol = f"_ZTS{mangled.decode().lstrip('*')}"
    name = readable(symbol)
    return "" if name == symbol or name.startswith(("std::", "__")) else name


def _word_at(address: int) -> int:
    return int.from_bytes(native.read_own_memory(address & _ALL_BITS, 8), "little")
