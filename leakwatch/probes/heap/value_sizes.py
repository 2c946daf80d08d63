"""pympler's size of a number or a string, which is all that is safe to hold while it is measured."""

from __future__ import annotations

import builtins
import importlib.util
import sys
from pathlib import Path
from typing import Any

import pympler


def _without_numpy(name: str, *arguments: Any) -> Any:
    if name.partition(".")[0] in ("numpy", "_testcapi"):
        raise ImportError(name)
    return __import__(name, *arguments)


def _private_asizeof() -> Any:
    """`pympler.asizeof` imports NumPy if it can, which is for the program to do, in its own time."""
    path = Path(pympler.__file__).with_name("asizeof.py")
    spec = importlib.util.spec_from_file_location(f"{__name__}.asizeof", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _without_numpy}
    spec.loader.exec_module(module)
    return module


_asizeof = _private_asizeof()


def size_of_value(value: complex | str | bytes) -> int:
    return int(_asizeof.flatsize(value))
