"""What kind of thing a type's instances are, told from its name and those of its bases."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from leakwatch.libraries import LIBRARIES
from leakwatch.model.heap import ObjectType, Owner
from leakwatch.probes import code
from leakwatch.probes.heap import numpy_arrays, torch_tensors

# The host memory of a tensor's C++ objects, whatever its size.
TENSOR_OVERHEAD_BYTES = 400

_TENSORS = frozenset(name for library in LIBRARIES for name in library.array_types)
# A pickler's memo has all that it has ever written, and an unpickler's all that it has read.
_OPAQUE = frozenset(
    [
        "_pickle.Pickler",
        "_pickle.Unpickler",
        *(it for each in LIBRARIES for it in each.opaque_types),
    ]
)
_ROLES: dict[str, Any] = {
    **{f"builtins.{name}": "value" for name in ("int", "float", "complex", "str", "bytes")},
    **{f"builtins.{name}": "container" for name in ("list", "tuple", "dict", "set", "frozenset")},
    **dict.fromkeys(("collections.deque", "functools._lru_cache_wrapper"), "container"),
    **dict.fromkeys(("_queue.SimpleQueue", "array.array"), "container"),
    **dict.fromkeys(("builtins.bytearray", "_io.BytesIO", "_io.StringIO", "mmap.mmap"), "buffer"),
    **dict.fromkeys((numpy_arrays.TYPE, *_TENSORS), "buffer"),
    "builtins.type": "class",
    "builtins.module": "module",
}
# The standard library's types that own a descriptor, a mapping or foreign memory.
_OWNING_MODULES = ("_io", "_socket", "mmap", "_ctypes", "sqlite3", "zlib", "_lzma", "_bz2")


class Base(NamedTuple):
    """A type or one of its bases."""

    module: str
    name: str
    is_native: bool = False  # its instances are made by native code
    is_extensions: bool = False  # it is an extension's, though it gives its module as `builtins`
    has_finalizer: bool = False


def users_modules(files: Mapping[str, str]) -> list[str]:
    """`files` are those of the loaded modules, by name."""
    found = (name for name, file in files.items() if file.endswith(".py") and code.is_users(file))
    return list(dict.fromkeys(["__main__", "__mp_main__", *found]))


def owner_of(module: str, users: Collection[str]) -> Owner:
    if module.partition(".")[0] == "leakwatch":
        return "leakwatch"
    return "user" if module in users else "library"


def describe(bases: Sequence[Base], users: Collection[str], address: int) -> ObjectType:
    """`bases` begin with the type itself, and leave out `object`."""
    lineage = tuple(f"{base.module}.{base.name}" for base in bases)
    # Ray runs an actor as a subclass of its own making.
    named = next((base for base in bases if base.module in users), bases[0])
    role: Any = next((_ROLES[name] for name in lineage if name in _ROLES), "other")
    is_tensor = not _TENSORS.isdisjoint(lineage)
    return ObjectType(
        named.name,
        lineage,
        role,
        owner_of(named.module, users),
        owns_native=role == "other" and any(map(_owns_native, bases)),
        is_unsized=is_tensor and set(torch_tensors.TYPES).isdisjoint(lineage),
        is_opaque=not _OPAQUE.isdisjoint(lineage),
        overhead_bytes=TENSOR_OVERHEAD_BYTES * is_tensor,
        address=address,
    )


def _owns_native(base: Base) -> bool:
    package = base.module.partition(".")[0]
    if base.has_finalizer or base.is_extensions or base.name == "PyCapsule":
        return True
    if package in sys.stdlib_module_names or package == numpy_arrays.PACKAGE:
        return package in _OWNING_MODULES
    return base.is_native
