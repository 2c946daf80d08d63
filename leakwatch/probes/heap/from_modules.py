"""Without the extension: a short search from the user's modules, one reference at a time.

No reference to an object is kept. It is known by its route: the calls that lead to it from
`sys.modules`, which are made again, atomically, for each thing that is read of it. Frames are never read.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, islice, repeat
from typing import Any, NamedTuple

from leakwatch.model.heap import (
    Contents,
    Link,
    LiveObject,
    Members,
    ObjectType,
    Paths,
    Root,
    RootKind,
    Step,
    Survey,
)
from leakwatch.probes.heap import numpy_arrays
from leakwatch.probes.heap.atomic_reads import read_atomically
from leakwatch.probes.heap.object_types import Base, describe, users_modules

MOST_SECONDS = 1.0
MOST_DEPTH = 12
# A container with more entries than this is measured, and not searched.
MOST_ENTRIES = 64
MOST_NAMES = 2000

_Route = tuple[tuple[Any, ...], ...]  # built-in functions, each with its further arguments
_TYPE = vars(type)  # read through these, a metaclass can intercept nothing
_bases_of, _members_of = _TYPE["__mro__"].__get__, _TYPE["__dict__"].__get__
_MODULE_DICT = (vars(types.ModuleType)["__dict__"].__get__,)
_CLOSURE = (vars(types.FunctionType)["__closure__"].__get__,)
_CELL_CONTENTS = (vars(types.CellType)["cell_contents"].__get__,)
_CACHE: Any = functools._lru_cache_wrapper
# For each container, the calls that lead to one of its newest entries.
_NEWEST: dict[Any, _Route] = {
    list: ((list.__getitem__, -1),),
    tuple: ((tuple.__getitem__, -1),),
    collections.deque: ((collections.deque.__getitem__, -1),),
    dict: ((dict.values,), (reversed,), (next,)),
    set: ((set.__iter__,), (next,)),
}
_GONE = (AttributeError, LookupError, TypeError, ValueError)  # it has changed since the last read


def _at(route: _Route, *more: Callable[[Any], Any]) -> Iterator[Any]:
    found: Iterator[Any] = iter([sys.modules])
    for function, *arguments in (*route, *zip(more)):
        found = map(function, found, *map(repeat, arguments))
    return found


def _read(route: _Route, *more: Callable[[Any], Any]) -> Any:
    """The last of `more` must give plain data. None if the route leads nowhere now."""
    with contextlib.suppress(*_GONE):
        return read_atomically(_at(route, *more))[0]
    return None


def _are(items: Iterable[Any], *kinds: type) -> Iterator[bool]:
    """Whether each is of exactly one of these types. Comparing addresses runs no metaclass's code."""
    return map(frozenset(map(id, kinds)).__contains__, map(id, map(type, items)))


def _value(route: _Route, *kinds: type) -> Any:
    """The object itself, if it is of one of these types, which have no finalizer and refer to nothing."""
    with contextlib.suppress(*_GONE):
        return read_atomically(compress(_at(route), _are(_at(route), *kinds)))[0]
    return None


def _keys(route: _Route, most: int) -> list[Any]:
    keys, again = (chain.from_iterable(_at(route, dict.keys)) for _ in range(2))
    with contextlib.suppress(*_GONE):
        return read_atomically(compress(keys, _are(islice(again, most), str, int)))
    return []


def _class_entries(kind: type, *wanted: type) -> list[tuple[str, Any]]:
    """A class's own attributes of these types."""
    members = [_members_of(kind)]
    values = chain.from_iterable(map(types.MappingProxyType.values, members))
    items = chain.from_iterable(map(types.MappingProxyType.items, members))
    return read_atomically(compress(items, _are(values, *wanted)))


def _base_among(kind: type, bases: Any) -> Any:
    return next((base for base in bases if issubclass(kind, base)), None)


class _Child(NamedTuple):
    route: _Route
    link: Link
    label: object = None


def _children(route: _Route, kind: type, is_namespace: bool) -> Iterator[_Child]:
    base = _base_among(kind, (dict, list, tuple, collections.deque))
    length = (_read(route, base.__len__) or 0) if base else 0
    if base is dict and (is_namespace or length <= MOST_ENTRIES):
        for key in _keys(route, MOST_NAMES):
            # A subclass may have `__missing__`.
            get = dict.__getitem__ if kind is dict else dict.get
            yield _Child((*route, (get, key)), Link.KEY, key)
    elif base and length <= MOST_ENTRIES:
        for index in range(length):
            yield _Child((*route, (base.__getitem__, index)), Link.INDEX, index)
    if kind is types.FunctionType:
        names = _read(
            route, vars(kind)["__code__"].__get__, vars(types.CodeType)["co_freevars"].__get__
        )
        for index, name in enumerate(names or ()):
            cell = (*route, _CLOSURE, (tuple.__getitem__, index), _CELL_CONTENTS)
            yield _Child(cell, Link.CLOSURE_CELL, name)
    elif issubclass(kind, type):
        for name in _read(route, _members_of, list) or ():
            item = (types.MappingProxyType.__getitem__, name)
            yield _Child((*route, (_members_of,), item), Link.ATTRIBUTE, name)
    else:
        for ancestor in _bases_of(kind):
            for name, member in _class_entries(
                ancestor, types.MemberDescriptorType, types.GetSetDescriptorType
            ):
                if name == "__dict__" or type(member) is types.MemberDescriptorType:
                    link = Link.NAMESPACE if name == "__dict__" else Link.ATTRIBUTE
                    yield _Child((*route, (member.__get__,)), link, name)


def _buffer_bytes(route: _Route, kind: type) -> int | None:
    if base := _base_among(kind, (str, bytes, bytearray)):
        return _read(route, base.__len__)  # type: ignore[no-any-return]
    for base in _bases_of(kind):
        if base is numpy_arrays.array_type():
            return _read(route, vars(base)["nbytes"].__get__)  # type: ignore[no-any-return]
        if base is sys.modules["_io"].StringIO or base is sys.modules["_io"].BytesIO:
            return _read(route, base.tell)  # type: ignore[no-any-return]
    return None


def _deep_bytes(route: _Route, depth: int = 4) -> float:
    """Each entry of a long container is taken to be as large as its newest."""
    kind = _read(route, type)
    if kind is None or issubclass(kind, (type, types.ModuleType, types.FunctionType)):
        return 0
    if (value := _value(route, int, float, complex, str, bytes)) is not None:
        return sys.getsizeof(value)
    size = _TYPE["__basicsize__"].__get__(kind) + (_buffer_bytes(route, kind) or 0)
    base = _base_among(kind, _NEWEST)
    length = (_read(route, base.__len__) or 0) if base else 0
    if depth and length > 8:
        return float(size + length * (8 + _deep_bytes((*route, *_NEWEST[base]), depth - 1)))
    children = islice(_children(route, kind, False), 8 if depth else 0)
    return float(size + sum(_deep_bytes(child.route, depth - 1) for child in children))


class ModuleReader:
    def __init__(self) -> None:
        names = _keys((), sys.maxsize)
        files = {
            name: _value((*self._globals_of(name), (dict.get, "__file__")), str) for name in names
        }
        self._users = users_modules({name: file for name, file in files.items() if file})
        self._types: dict[int, ObjectType] = {}
        self._found: list[tuple[_Child, type]] = []
        roots = [Root(RootKind.MODULE, name) for name in self._users if name in files]
        steps: list[Step] = []
        met = {_read(self._globals_of(name), id) for name in names}
        pending = collections.deque(
            (at, self._globals_of(root.name), dict, True, 0) for at, root in enumerate(roots)
        )
        deadline = time.thread_time() + MOST_SECONDS
        while pending and time.thread_time() < deadline:
            parent, route, kind, is_namespace, depth = pending.popleft()
            for child in _children(route, kind, is_namespace):
                found, address = _read(child.route, type), _read(child.route, id)
                if found is None or address in met or not self._is_wanted(child.route, found):
                    continue
                met.add(address)
                if depth < MOST_DEPTH:
                    has_names = child.link is Link.NAMESPACE
                    pending.append(
                        (len(roots) + len(steps), child.route, found, has_names, depth + 1)
                    )
                steps.append(Step(parent, self._describe(found)))
                self._found.append((child, found))
        self.survey = Survey(Paths(roots, steps), [Contents() for _ in steps])

    @staticmethod
    def _globals_of(module: str) -> _Route:
        return ((dict.get, module), _MODULE_DICT)

    def _describe(self, kind: type) -> ObjectType:
        if id(kind) not in self._types:
            bases = [
                Base(_module_of(each), _TYPE["__name__"].__get__(each)) for each in _bases_of(kind)
            ]
            self._types[id(kind)] = describe(bases[:-1] or bases, self._users, id(kind))
        return self._types[id(kind)]

    def _is_wanted(self, route: _Route, kind: type) -> bool:
        described = self._describe(kind)
        if described.role == "class":
            return _value((*route, (_TYPE["__module__"].__get__,)), str) in self._users
        if described.role == "value":
            return (_buffer_bytes(route, kind) or 0) > MOST_NAMES
        return described.role != "module" and described.owner != "leakwatch"

    def follow(self, _: Paths) -> list[LiveObject | None]:
        return [self._see(child, kind) for child, kind in self._found]

    def contents_of(self, step: int) -> Contents:
        child, kind = self._found[step]
        base = _base_among(kind, _NEWEST)
        entry = base and _read((*child.route, *_NEWEST[base]), type)
        lineage = self._describe(entry).lineage if entry is not None else ()
        return Contents(bytes=_deep_bytes(child.route), entry_types=lineage)

    def _see(self, child: _Child, kind: type) -> LiveObject | None:
        route, address = child.route, _read(child.route, id)
        if _read(route, type) is not kind:
            return None
        base = _base_among(kind, _NEWEST)
        length, capacity = base and _read(route, base.__len__), None
        if base is collections.deque:
            capacity = _read(route, vars(base)["maxlen"].__get__)
        elif kind is _CACHE and (info := _read(route, _CACHE.cache_info)):
            length, capacity = info.currsize, info.maxsize
        members = _members(route, kind) if self._describe(kind).role == "other" else None
        size = _buffer_bytes(route, kind)
        return LiveObject(address, child.link, child.label, length, capacity, size, members=members)


def _module_of(kind: type) -> str:
    with contextlib.suppress(AttributeError):
        module = _TYPE["__module__"].__get__(kind)
        return module if type(module) is str else ""
    return ""


def _members(route: _Route, kind: type) -> Members | None:
    if not _TYPE["__dictoffset__"].__get__(kind) or kind is types.FunctionType:
        return None
    bases = reversed(_bases_of(kind))
    inherited = dict(
        each for base in bases for each in _class_entries(base, int, float, types.FunctionType)
    )
    numbers = {n: value for n, value in inherited.items() if type(value) is not types.FunctionType}
    methods = [
        value.__code__.co_names
        for name, value in inherited.items()
        if type(value) is types.FunctionType
        and name != "__init__"
        and "len" in value.__code__.co_names
    ]
    lengths = {}
    namespaces = (each for each in _children(route, kind, False) if each.link is Link.NAMESPACE)
    for namespace in islice(namespaces, 1):
        for child in _children(namespace.route, dict, False):
            base = _base_among(_read(child.route, type) or object, _NEWEST)
            if base:
                lengths[str(child.label)] = _read(child.route, base.__len__) or 0
            elif (value := _value(child.route, int, float)) is not None:
                numbers[str(child.label)] = value
    return Members(numbers, lengths, methods)
