"""The one codec: from dataclasses and named tuples to JSON's types, and back by their type hints."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, Literal, TypeVar

_Value = TypeVar("_Value")
# Takes the stored value, and its key for the message if it does not fit.
_Decoder = Callable[[Any, str], Any]

# No measurement is this large, and arithmetic on a larger number can overflow.
_LARGEST_NUMBER = 1e30
# A later release may add values for these keys within the same format.
_OPEN_ENDED = ("kind", "resource")


def to_plain(value: object) -> Any:
    """A mapping whose keys are not strings becomes a list of pairs."""
    if is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: to_plain(each) for key, each in value.items()}
        value = list(value.items())
    return list(map(to_plain, value)) if isinstance(value, (tuple, list, frozenset)) else value


def from_plain(kind: type[_Value], stored: object, name: str = "the value") -> _Value:
    """Raises TypeError, with the key's name, for a value that does not fit its hint.

    Keys that a later release has added are passed over.
    """
    value: _Value = _decoder(kind)(stored, name)  # type: ignore[arg-type]
    return value


def check_format(name: str, stored: int, newest: int) -> None:
    if stored > newest:
        raise ValueError(
            f"{name} has format {stored} and this leakwatch reads up to format {newest}: "
            "upgrade leakwatch-ml"
        )


def _expect(fits: bool, value: Any, key: str) -> Any:
    if not fits:
        raise TypeError(f"{key} cannot be {repr(value)[:40]}")
    return value


def _number(value: Any, key: str) -> Any:
    return _expect(isinstance(value, (int, float)) and abs(value) < _LARGEST_NUMBER, value, key)


def _whole_number(value: Any, key: str) -> Any:
    """Some tools save 1 as 1.0."""
    return int(value) if _number(value, key) % 1 == 0 else value


def _items(value: Any, key: str, length: int | None = None) -> Any:
    return _expect(isinstance(value, (list, tuple)) and length in (None, len(value)), value, key)


@cache
def _decoder(hint: Any) -> _Decoder:
    form, parts = typing.get_origin(hint), typing.get_args(hint)
    if form is Literal:
        return lambda value, key: _expect(
            value in parts or (key in _OPEN_ENDED and isinstance(value, str)), value, key
        )
    inner = [_decoder(each) for each in parts if each is not ...]
    if form in (types.UnionType, typing.Union):  # always something or None
        return lambda value, key: None if value is None else inner[0](value, key)
    if form is tuple and parts[-1] is not ...:
        return lambda value, key: tuple(
            decode(each, key)
            for decode, each in zip(inner, _items(value, key, len(inner)), strict=True)
        )
    if form in (tuple, Sequence, frozenset):
        build = frozenset if form is frozenset else tuple
        return lambda value, key: build([inner[0](each, key) for each in _items(value, key)])
    if form is Mapping:
        return lambda value, key: {
            inner[0](name, key): inner[1](each, key)
            for name, each in (value.items() if isinstance(value, dict) else _items(value, key))
        }
    if is_dataclass(hint) or hasattr(hint, "_fields"):
        return _record_decoder(hint)
    if issubclass(hint, Enum):
        return lambda value, key: hint(value)
    if hint in (int, float):
        return _whole_number if hint is int else _number
    return lambda value, key: _expect(isinstance(value, hint), value, key)


def _record_decoder(record: Any) -> _Decoder:
    hints = typing.get_type_hints(record)
    names = [each.name for each in fields(record) if each.init] if is_dataclass(record) else hints
    decoders = {name: _decoder(hints[name]) for name in names}

    def decode(value: Any, key: str) -> Any:
        stored = _expect(isinstance(value, dict), value, key).items()
        return record(**{name: decoders[name](it, name) for name, it in stored if name in decoders})

    return decode
