"""What the walk needs to know of an object, learnt without running any of the user's code.

Types are told apart by `id` and read through `type`'s own descriptors, since a metaclass can
define `__hash__`, `__eq__` and `__getattribute__`, and `isinstance` can run `__class__`.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import queue
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from leakwatch.probes import code
from leakwatch.probes.extension import AVAILABLE
from leakwatch.probes.holders.buffers import BUFFER_READERS, Buffer, sized
from leakwatch.probes.symbols import is_interpreter, library_at

_TYPE = vars(type)
bases_of: Callable[[type], tuple[type, ...]] = _TYPE["__mro__"].__get__
members_of: Callable[[type], Mapping[str, Any]] = _TYPE["__dict__"].__get__
name_of: Callable[[type], str] = _TYPE["__name__"].__get__
basic_size_of: Callable[[type], int] = _TYPE["__basicsize__"].__get__
_flags_of: Callable[[type], int] = _TYPE["__flags__"].__get__
_HEAP_TYPE = 1 << 9
_WORD = ctypes.sizeof(ctypes.c_void_p)

LruCache: Any = functools._lru_cache_wrapper
_ATOMS = (int, float, complex, bool, type(None), range, types.CodeType)
_LENGTHS: dict[int, Callable[[Any], int]] = {
    **{id(kind): kind.__len__ for kind in (list, tuple, dict, set, frozenset, collections.deque)},
    id(LruCache): lambda cache: LruCache.cache_info(cache).currsize,
    id(queue.SimpleQueue): queue.SimpleQueue.qsize,
}
# Where a container keeps the pointer to its entries, which are a block of their own.
_ENTRY_POINTERS = {id(list): (3,), id(dict): (4,), id(set): (5,)}
# The standard library's types that own a descriptor, a mapping or foreign memory.
_OWNING_MODULES = ("_io", "_socket", "mmap", "_ctypes", "sqlite3", "zlib", "_lzma", "_bz2")


@dataclass(frozen=True)
class Shape:
    name: str
    lineage: tuple[str, ...]  # the type and its bases, each with its module
    role: Literal["atom", "container", "buffer", "class", "skip", "other"]
    is_users: bool = False
    length: Callable[[Any], int] | None = None
    buffer: Callable[[Any], Buffer | None] | None = None
    pointer_words: tuple[int, ...] = ()  # the words of an instance that may point to a block
    opaque: bool = False  # owns memory that Python cannot see


class Shapes(dict[int, Shape]):
    """By the id of the type. Kept for one walk only, as a type's id can be reused."""

    def of(self, obj: object) -> Shape:
        return self.of_class(type(obj))

    def of_class(self, kind: type) -> Shape:
        return self.get(id(kind)) or self.setdefault(id(kind), _shape(kind))


def module_of(kind: type) -> str:
    try:
        module = _TYPE["__module__"].__get__(kind)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def namespace_of(module: types.ModuleType) -> dict[str, Any]:
    return vars(types.ModuleType)["__dict__"].__get__(module)  # type: ignore[no-any-return]


def is_users_module(name: str) -> bool:
    if name in ("__main__", "__mp_main__"):
        return True
    module = sys.modules.get(name)
    if module is None or not issubclass(type(module), types.ModuleType):
        return False
    file = namespace_of(module).get("__file__")
    return type(file) is str and file.endswith(".py") and code.is_users(file)


def _shape(kind: type) -> Shape:
    bases = bases_of(kind)
    lineage = tuple(f"{module_of(base)}.{name_of(base)}" for base in bases[:-1])
    # Ray runs an actor as a subclass of its own making.
    users = next((base for base in bases if is_users_module(module_of(base))), None)
    shape = functools.partial(
        Shape, name_of(kind if users is None else users), lineage, is_users=users is not None
    )
    if kind is str or kind is bytes:  # one that `+=` keeps replacing is a holder too
        return shape("atom", buffer=functools.partial(sized, kind))
    if any(kind is atom for atom in _ATOMS) or "numpy.generic" in lineage:
        return shape("atom")
    if issubclass(kind, type):
        return shape("class")
    if issubclass(kind, types.ModuleType) or module_of(kind).startswith("leakwatch."):
        return shape("skip")
    words = tuple(range(2, min(basic_size_of(kind) // _WORD, 16)))
    for base, name in zip(bases, lineage, strict=False):
        if id(base) in _LENGTHS:
            pointers = _ENTRY_POINTERS.get(id(base), ())
            return shape("container", length=_LENGTHS[id(base)], pointer_words=pointers)
        if name in BUFFER_READERS:
            reader = functools.partial(BUFFER_READERS[name], base)
            return shape("buffer", buffer=reader, pointer_words=words)
    if any(map(_is_foreign, bases[:-1])):
        return shape("other", pointer_words=words, opaque=True)
    finalised = any(
        "__del__" in members_of(base) and _flags_of(base) & _HEAP_TYPE for base in bases
    )
    return shape("other", opaque=finalised)


def _is_foreign(kind: type) -> bool:
    package = module_of(kind).partition(".")[0]
    if package == "builtins" and AVAILABLE and not _flags_of(kind) & _HEAP_TYPE:
        # An extension's type that gives no module of its own, as Pillow's do not.
        return name_of(kind) == "PyCapsule" or not is_interpreter(library_at(id(kind) + 1))
    if package in sys.stdlib_module_names or package == "numpy":
        return package in _OWNING_MODULES
    constructor = members_of(kind).get("__new__")
    return not _flags_of(kind) & _HEAP_TYPE or type(constructor) is types.BuiltinFunctionType


def pointers_in(obj: object, words: tuple[int, ...]) -> list[int]:
    address, read = id(obj), ctypes.c_size_t.from_address
    return [read(address + _WORD * word).value for word in words]


def entries(container: Any, start: int, stop: int) -> list[object]:
    """A container's entries, counted from the newest. Each slice is taken in one C call."""
    kind = type(container)
    for _ in range(3):
        try:
            if issubclass(kind, dict):
                views = (dict.values(container), dict.keys(container))
                return [
                    each for view in views for each in list(islice(reversed(view), start, stop))
                ]
            return list(islice(_newest_first(container, kind), start, stop))
        except RuntimeError:  # another thread changed it between two of our calls
            continue
    return []


def _newest_first(container: Any, kind: type) -> Iterator[object]:
    for base in (list, collections.deque):
        if issubclass(kind, base):
            return base.__reversed__(container)
    for other in (tuple, set, frozenset):
        if issubclass(kind, other):
            return other.__iter__(container)
    return iter(gc.get_referents(container))
