"""Takes the copy of the heap: one C call, which writes to no object and keeps no reference."""

from __future__ import annotations

import struct
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from leakwatch.model.heap import DeviceTensor, HeapCopy, Hit, ObjectType, Owner, Root, RootKind
from leakwatch.model.readings import MIB
from leakwatch.probes import code, symbols
from leakwatch.probes.heap.layouts import layouts
from leakwatch.probes.heap.object_types import Base, describe, owner_of, users_modules
from leakwatch.probes.heap.torch_tensors import shape_of
from leakwatch.probes.pages import PageTable
from leakwatch.probes.spare_memory import spare_bytes
from leakwatch.support.extension import native

# Every thread of the program waits for the copy, which is cut short after this much CPU time.
# That leaves a margin below the 1.3 s that no pause may pass.
LONGEST_PAUSE_SECONDS = 1.2
# What a copy takes before it has any object. With less to spare there is none.
LEAST_BYTES = 4 * MIB

_FRAME = ObjectType("frame")
_NOTHING = memoryview(b"").cast("I")
_EMPTY = HeapCopy(
    *(_NOTHING, _NOTHING, _NOTHING, _NOTHING, _NOTHING, memoryview(b"").cast("f")),
    *(memoryview(bytes(4)).cast("I"), _NOTHING, _NOTHING),
    object_types=[_FRAME, _FRAME],
    roots=[],
    is_whole=False,
)


def copy_heap(
    most_bytes: int = sys.maxsize,
    seconds: float = LONGEST_PAUSE_SECONDS,
    of_coarse_table: bool = False,
    with_gradients: bool = False,
    pages: PageTable | None = None,
    is_users_only: bool = False,
) -> tuple[HeapCopy, bytes]:
    """The copy, and the live blocks of the sampler's table, or of the flight recorder's coarse one.

    With its analysis it takes no more than `most_bytes`, nor than the process can spare just now.
    With `pages`, each size is only what the kernel counts. A copy that `is_users_only` leaves out
    the libraries' own objects and the garbage, which in a training program are most objects.
    """
    if (spare := spare_bytes()) < LEAST_BYTES:
        return _EMPTY, b""
    users = users_modules(dict(native.list_modules(sys.modules)))
    nodes, edges, blocks, hits, tensors, handles, own, shared, names, is_whole = native.copy_heap(
        sys.modules,
        users,
        layouts(with_gradients),
        seconds,
        min(most_bytes, spare),
        of_coarse_table,
        pages.buffers if pages else None,
        is_users_only,
    )
    types, roots = names
    # `Node`, `Edge`, `Block` and `Hit` in the C. The last node only ends the edges.
    words, pairs = memoryview(nodes).cast("I"), memoryview(edges).cast("I")
    sampled = memoryview(blocks).cast("Q")[::4]
    copy = HeapCopy(
        addresses=memoryview(nodes).cast("Q")[:-3:3],
        types=memoryview(nodes).cast("H")[3:-12:12],
        first_edges=words[2::6],
        lengths=words[3:-6:6],
        sizes=memoryview(nodes).cast("f")[4:-6:6],
        references=words[5:-6:6],
        flags=memoryview(nodes)[23:-24:24],
        targets=pairs[::2],
        positions=pairs[1::2],
        object_types=_object_types(types, set(users)),
        roots=_roots(roots, set(users)),
        hits=[
            Hit(sampled[at], node, bool(is_it))
            for at, node, is_it in struct.iter_unpack("III", hits)
        ],
        is_whole=is_whole and not is_users_only,
        was_cut_short=not is_whole,
        device_tensors=list(_device_tensors(tensors)),
        handles=memoryview(handles).cast("Q"),
        instance_sizes=(0, 0, *(row[-1] for row in types)),
        own_buffers=own,
        shared_buffers=shared,
    )
    return copy, blocks


def _device_tensors(rows: bytes) -> Iterator[DeviceTensor]:
    for *figures, sizes, node, count, element, device, trains in struct.iter_unpack(
        "6Q40sIBBB?", rows
    ):
        shape = shape_of(memoryview(sizes).cast("q")[:count], element)
        yield DeviceTensor._make((*figures, node, device, trains, shape))


def _object_types(rows: Sequence[Any], users: Collection[str]) -> list[ObjectType]:
    bases = [Base("", "")] * 2
    for address, module, name, _, is_heap, is_native, has_finalizer, _ in rows:
        # An extension's type may give no module of its own, as Pillow's and PyO3's do not.
        is_extensions = module == "builtins" and bool(
            is_native if is_heap else not symbols.is_interpreter(symbols.library_at(address + 1))
        )
        bases.append(Base(module, name, bool(is_native), is_extensions, bool(has_finalizer)))
    described = (
        describe([bases[at] for at in numbers] or [itself], users, address)
        for itself, (address, _, _, numbers, *_) in zip(bases[2:], rows, strict=True)
    )
    return [_FRAME, _FRAME, *described]


def _roots(rows: Sequence[Any], users: Collection[str]) -> list[tuple[int, Root]]:
    roots = []
    for node, kind, name, *frame in rows:
        if frame:
            thread, depth, code_address, file, module_file = frame
            owner = _owner_of_code(module_file if file == code.BY_VALUE else file)
            roots.append((node, Root(RootKind(kind), name, thread, depth, code_address, owner)))
        else:
            roots.append((node, Root(RootKind.MODULE, name, owner=owner_of(name, users))))
    main = threading.main_thread().ident
    return sorted(roots, key=lambda each: (each[1].thread != main, each[1].thread, each[1].depth))


def _owner_of_code(file: str) -> Owner:
    if file.startswith(code.CHECKS) and not file.endswith("checker.py"):
        return "user"  # it holds the env that is being checked
    if file.startswith(code.OURS):
        return "leakwatch"
    return "user" if code.is_users(file) or file == "<string>" else "library"
