"""What a running IPython shell knows: its cells, and the objects that it keeps by itself."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Callable
from typing import Any

from leakwatch.libraries.ipython import CELL_NAME, LAST_TRACEBACK, OUT, SHELL
from leakwatch.libraries.library import ShellCache

_names: dict[str, str] = {}  # each cell's name, by its text


def shell() -> Any:
    """The running shell, or None outside of IPython."""
    module, name = SHELL
    return getattr(_attributes(sys.modules.get(module)).get(name), "_instance", None)


def _attributes(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def cell_name(file: str) -> str:
    """Names a cell's temporary file, and registers its source with `linecache` under that name. A
    cell that is run again keeps its first number, so that its lines stay the same."""
    number = _attributes(_attributes(shell()).get("compile")).get("_filename_map", {}).get(file)
    if number is None or not (lines := linecache.getlines(file)):
        return file
    text = "".join(lines)
    if text not in _names:
        name = CELL_NAME.format(number)
        # Cells that get no history entry, as under `%%capture`, share a number.
        while name in _names.values():
            name += "'"
        _names[text] = name
    linecache.cache[_names[text]] = len(text), None, lines, _names[text]
    return _names[text]


def shell_cache_finder() -> Callable[[int, object], ShellCache | None]:
    """A function that tells which of the shell's caches has an object, given its address and name."""
    if not (own := _attributes(shell())):  # not IPython, so nothing is cached
        return lambda address, name: None
    # Each set is built without releasing the GIL, so this thread never holds an object's last reference.
    results = set(map(id, own.get("user_ns_hidden", {}).values()))
    errors = set(map(id, map(vars(sys).get, ("last_traceback", "last_value", "last_exc"))))
    errors.update(map(id, map(_attributes(own.get("InteractiveTB")).get, ["tb"])))

    def cache_of(address: int, name: object) -> ShellCache | None:
        for cache, addresses in ((OUT, results), (LAST_TRACEBACK, errors)):
            if address in addresses and isinstance(name, str) and re.fullmatch(cache.aliases, name):
                return cache
        return None

    return cache_of
