"""Restores the file names in the frames of functions that cloudpickle sent by value.

That is how a worker gets an env that is defined in the main script. Since cloudpickle 3.1.3 such
code has no file name, but its function's globals still have `__file__`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, compress, repeat
from operator import attrgetter, is_
from types import CodeType, FunctionType
from typing import Any

from leakwatch.probes.code import BY_VALUE
from leakwatch.probes.heap.atomic_reads import HAS_GIL, read_atomically, tracked_objects
from leakwatch.report import Frame
from leakwatch.support.extension import AVAILABLE, native

_files: dict[tuple[str, int], str] = {}  # by function and line


def with_files(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The stack with its files restored. Slow for a new frame, as every function is searched."""
    unknown = {(each.function, each.line) for each in stack if each.file == BY_VALUE} - set(_files)
    if unknown:
        _files.update(dict.fromkeys(unknown, BY_VALUE))
        _files.update(_places())
    return tuple(
        replace(each, file=_files[each.function, each.line]) if each.file == BY_VALUE else each
        for each in stack
    )


def _places() -> Iterator[tuple[tuple[str, int], str]]:
    for outermost, file in native.list_functions(BY_VALUE) if AVAILABLE else _list_functions():
        programs = [outermost]
        for program in programs:
            programs += (each for each in program.co_consts if type(each) is CodeType)
            for _, _, line in program.co_lines():
                yield (program.co_name, line or 0), file
                yield ("", line or 0), file  # tracemalloc gives no function's name


def _list_functions() -> list[tuple[CodeType, str]]:
    """Does what `native.list_functions` does, where the extension is not built."""
    everything: list[Any] = []

    def functions(attribute: str) -> Iterator[Any]:
        chosen = compress(everything, map(is_, map(type, everything), repeat(FunctionType)))
        return map(attrgetter(attribute), chosen)

    files = map(dict.get, functions("__globals__"), repeat("__file__"))
    stages = chain(
        map(everything.extend, [tracked_objects()]),
        zip(functions("__code__"), files, strict=True),
        map(list.clear, [everything]),
    )
    found = filter(None, read_atomically(stages) if HAS_GIL else ())
    return [
        (code, file) for code, file in found if code.co_filename == BY_VALUE and type(file) is str
    ]
