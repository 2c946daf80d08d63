"""Gives back their file to the frames of functions that cloudpickle sent by value.

That is how a worker gets an env that is defined in the main script. Since cloudpickle 3.1.3 such
code has no file name, but its function's globals still have `__file__`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from operator import is_
from types import CodeType, FunctionType

from leakwatch.probes.census import tracked_objects
from leakwatch.probes.code import BY_VALUE
from leakwatch.report import Frame

_files: dict[tuple[str, int], str] = {}  # by function and line


def with_files(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Slow the first time that a frame is met: it looks at every function of the process."""
    unknown = {(each.function, each.line) for each in stack if each.file == BY_VALUE} - set(_files)
    if unknown:
        _files.update(dict.fromkeys(unknown, BY_VALUE))
        _files.update(_places())
    return tuple(
        replace(each, file=_files[each.function, each.line]) if each.file == BY_VALUE else each
        for each in stack
    )


def _places() -> Iterator[tuple[tuple[str, int], str]]:
    for function in tracked_objects(is_, FunctionType):
        if function.__code__.co_filename == BY_VALUE and "__file__" in function.__globals__:
            file, programs = str(function.__globals__["__file__"]), [function.__code__]
            for program in programs:
                programs += (each for each in program.co_consts if type(each) is CodeType)
                for _, _, line in program.co_lines():
                    yield (program.co_name, line or 0), file
                    yield ("", line or 0), file  # tracemalloc gives no function's name
