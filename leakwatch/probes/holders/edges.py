"""The names of the references from one object to others, as they would be written in code."""

from __future__ import annotations

import collections
import contextlib
import gc
import types
from collections.abc import Iterator
from itertools import islice
from typing import Any

from leakwatch.probes.holders.roots import resumable_locals
from leakwatch.probes.holders.shapes import bases_of, members_of, name_of
from leakwatch.probes.holders.uncollected import uncollected

# Only this many of a container's newest entries are named.
MOST_NAMED = 5000
_LONGEST_KEY = 40


def attributes_of(obj: object) -> dict[str, Any]:
    """An instance's own dict, or a class's, whatever `__dict__` has been made to mean."""
    if issubclass(type(obj), type):
        return next(iter(gc.get_referents(members_of(obj))))  # type: ignore[arg-type,no-any-return]
    for base in bases_of(type(obj)):
        descriptor: Any = members_of(base).get("__dict__")
        if type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            found = uncollected(descriptor.__get__, obj)
            return found if type(found) is dict else {}
    return {}


def fields_of(obj: object) -> dict[str, Any]:
    """An instance's attributes, whether in its dict or in slots."""
    return attributes_of(obj) | dict(_slots_of(obj))


def _slots_of(obj: object) -> Iterator[tuple[str, object]]:
    for ancestor in bases_of(type(obj)):
        for name, member in list(members_of(ancestor).items()):
            if type(member) is types.MemberDescriptorType and name != "__dict__":
                with contextlib.suppress(AttributeError):  # an empty slot
                    yield name, member.__get__(obj)


def named_children(obj: Any) -> Iterator[tuple[str, object]]:
    """Each reference with its label. An inner part that has no name is labelled by its type."""
    kind = type(obj)
    with contextlib.suppress(RuntimeError):  # another thread changed it
        if issubclass(kind, dict):
            for key, value in list(islice(reversed(dict.items(obj)), MOST_NAMED)):
                yield f"[{_key_text(key)}]", value
        for base in (list, collections.deque):
            if issubclass(kind, base):
                last = base.__len__(obj) - 1
                for back, value in enumerate(list(islice(base.__reversed__(obj), MOST_NAMED))):
                    yield f"[{last - back}]", value
        if issubclass(kind, tuple):
            for index, value in enumerate(islice(tuple.__iter__(obj), MOST_NAMED)):
                yield f"[{index}]", value
    if kind is dict or kind is list or kind is tuple or kind is collections.deque:
        return
    if kind is types.FunctionType:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                yield f".<closure>.{name}", cell.cell_contents
    for name, value in resumable_locals(obj).items():
        yield f".{name}", value
    attributes = attributes_of(obj)
    for name, value in list(attributes.items())[:MOST_NAMED]:
        if type(name) is str:
            yield f".{name}", value
    for name, value in _slots_of(obj):
        yield f".{name}", value
    if kind is types.FunctionType:
        yield from ((".__defaults__", obj.__defaults__), (".__kwdefaults__", obj.__kwdefaults__))
    if not issubclass(kind, (dict, list, set, frozenset, collections.deque)):
        for index, part in enumerate(gc.get_referents(obj)[:MOST_NAMED]):
            if part is not attributes:
                yield f"<{name_of(type(part))} {index}>", part


def _key_text(key: object, nested: bool = False) -> str:
    kind = type(key)
    if kind is str:
        return repr(key[:_LONGEST_KEY])  # type: ignore[index]
    if kind is bool or kind is float or key is None or (kind is int and abs(key) < 2**128):  # type: ignore[arg-type]
        return repr(key)
    if kind is tuple and not nested:
        return f"({', '.join(_key_text(each, True) for each in key[:4])})"  # type: ignore[index]
    return f"<{name_of(kind)} {id(key):#x}>"
