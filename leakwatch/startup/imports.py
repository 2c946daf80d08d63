"""Imports made before the program's first line, without deciding anything that is its to decide."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

# psutil has no settings, and finds itself through `sys.modules`.
_SHARED = sys.stdlib_module_names | {"leakwatch", "psutil"}


def _before_the_standard_library() -> list[str]:
    standard = os.path.dirname(os.__file__)
    return sys.path[: sys.path.index(standard)] if standard in sys.path else []


def hidden_by_the_program() -> set[str]:
    """The standard modules that the program's folder, or PYTHONPATH, has a module of its own for."""
    script = sys.argv[0]
    folder = "." if script in ("", "-", "-c", "-m") else os.path.dirname(os.path.realpath(script))
    names = set()
    for place in (folder, script, *_before_the_standard_library()):
        with contextlib.suppress(OSError):
            names |= {
                name
                for entry in os.listdir(place)
                if (name := entry.partition(".")[0]) in sys.stdlib_module_names
                and (entry != name or os.path.exists(os.path.join(place, entry, "__init__.py")))
            }
    return names


@contextlib.contextmanager
def privately() -> Iterator[None]:
    """What is imported in the block is forgotten afterwards, so that the program gets a copy of its
    own, unless it is the very standard module that the program would get anyway."""
    hidden, loaded, path = hidden_by_the_program(), set(sys.modules), sys.path[:]
    first = _before_the_standard_library()
    sys.path[:] = path[len(first) :][:2] + first + path[len(first) + 2 :]
    try:
        yield
    finally:
        sys.path[:] = path
        for name in sys.modules.keys() - loaded:
            top = name.partition(".")[0]
            if top in hidden or not (top in _SHARED or top.startswith("_")):
                del sys.modules[name]
