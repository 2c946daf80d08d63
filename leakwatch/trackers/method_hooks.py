"""Tells us when the program is about to call a library's method."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class MethodHook:
    """Takes a method's place in its class. Each lookup calls `note` with the instance, and gives the
    original, so nothing of ours is on the stack while that runs."""

    def __init__(self, kind: type, name: str, note: Callable[[object], None]) -> None:
        self._kind, self._name, self._note = kind, name, note
        self._original: Any = getattr(kind, name)
        self._was_inherited = name not in vars(kind)
        setattr(kind, name, self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None:
            self._note(instance)
        return self._original.__get__(instance, owner)

    def remove(self) -> None:
        if vars(self._kind).get(self._name) is not self:
            return
        if self._was_inherited:
            delattr(self._kind, self._name)
        else:
            setattr(self._kind, self._name, self._original)
