"""One object's own size, from pympler, without running any of the user's code."""

from __future__ import annotations

import builtins
import importlib.util
import sys
import threading
from functools import cache
from pathlib import Path
from types import MappingProxyType, MethodDescriptorType, WrapperDescriptorType
from typing import Any
from weakref import ProxyTypes

import pympler

# pympler calls these, and a class may define them in Python.
_HOOKS = ("__sizeof__", "__len__", "__class__", "__getattr__", "__getattribute__")
# These hand such calls on to another object. A thread-local one first runs its `__init__` again.
_PROXIES: tuple[type, ...] = (*ProxyTypes, MappingProxyType, threading.local)
_NATIVE_METHODS = (MethodDescriptorType, WrapperDescriptorType)


def size_of(item: object) -> int:
    """Where pympler would call Python code, only the object's fixed part is counted."""
    kind = type(item)
    if type(kind) is type and not issubclass(kind, _PROXIES):
        hooks = (vars(it)[name] for it in kind.__mro__[:-1] for name in _HOOKS if name in vars(it))
        if all(type(hook) in _NATIVE_METHODS for hook in hooks):
            return int(_asizeof().flatsize(item))
    return object.__sizeof__(item)


def _import_but_numpy(name: str, *arguments: Any) -> Any:
    if name.partition(".")[0] in ("numpy", "_testcapi"):
        raise ImportError(name)
    return __import__(name, *arguments)


@cache
def _asizeof() -> Any:
    """A copy of our own, since `pympler.asizeof` imports NumPy, which is for the program to do."""
    origin = Path(pympler.__file__).with_name("asizeof.py")
    spec: Any = importlib.util.spec_from_file_location(f"{__name__}.asizeof", origin)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_but_numpy}
    spec.loader.exec_module(module)
    return module
