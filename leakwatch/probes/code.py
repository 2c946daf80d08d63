"""Tells the user's code from a library's, and chooses which frame of a stack to blame."""

from __future__ import annotations

import ast
import linecache
import os
import re
import sysconfig
from collections.abc import Sequence
from functools import lru_cache

from leakwatch.libraries import BY_VALUE_FILE, LIBRARIES
from leakwatch.libraries.library import Library
from leakwatch.model.readings import COMPILING, IMPORTING, ORDINARY, Line, Pool, Source, WarmUp
from leakwatch.probes import ipython_shell, packages, statements, tensorflow_autograph
from leakwatch.report import Frame
from leakwatch.support.masking import masked_lines

OURS = packages.OURS
CHECKS = f"{OURS}checks{os.sep}"
_STANDARD = os.path.dirname(os.__file__) + os.sep
_LAUNCHERS = sysconfig.get_path("scripts") + os.sep
_GENERATED = "|".join(name for library in LIBRARIES for name in library.generated_files)
_INSTALLED = re.compile(rf"[/\\]((site|dist)-packages[/\\]|{_GENERATED})")
BY_VALUE = BY_VALUE_FILE  # the file name of a function that was pickled with its code
# The made-up file names of code that the user typed, or that was sent to a worker.
_TYPED = ("<stdin>", "<python-input-", *(name for it in LIBRARIES for name in it.user_code_files))


@lru_cache(maxsize=8192)
def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(_TYPED)
    # Cython's frames name files that do not exist here, such as "python/ray/_raylet.pyx".
    if file.endswith((".pyx", ".pxi")):
        return False
    return not (file.startswith((OURS, _STANDARD, _LAUNCHERS)) or _is_installed(file))


@lru_cache(maxsize=8192)
def _is_installed(file: str) -> bool:
    if _INSTALLED.search(file):
        return True
    # `pip install --target` fills a folder of any name, which may hold the user's scripts too.
    return not file.startswith(_STANDARD) and packages.top_level(file) is not None


@lru_cache(maxsize=8192)
def _patience_with(file: str) -> WarmUp:
    path = file.replace(os.sep, "/")
    return _compiling(next((it for it in LIBRARIES if path.endswith(it.compiler_files)), None))


def _compiling(library: Library | None) -> WarmUp:
    if library is None:
        return ORDINARY
    return COMPILING._replace(seconds=library.compile_seconds or COMPILING.seconds)


def is_same_package(first: str, second: str) -> bool:
    """Whether two files belong to one installed package, or to a pair such as `jax` and `jaxlib`."""
    shorter, longer = sorted(map(_top_level, (first, second)))
    return bool(shorter) and longer.startswith(shorter)


def _top_level(file: str) -> str:
    match = re.search(r"-packages[/\\]([^/\\]+)", file)
    return match[1] if match else packages.top_level(file) or ""


def blamed(stack: Sequence[Frame]) -> int:
    """The index of the user's innermost frame or, if there is none, a package's innermost frame."""
    for index, frame in enumerate(stack):
        if is_users(frame.file):
            return index
    if stack[-1].file == "<string>":  # python -c
        for index, frame in enumerate(stack):
            if frame.file == "<string>" and frame.function not in ("__init__", "<lambda>"):
                return index
    return next((index for index, frame in enumerate(stack) if _is_installed(frame.file)), 0)


def source_of(pool: Pool, stack: Sequence[Frame], binary: str = "") -> Source:
    """The source that a stack counts towards, innermost frame first. An empty one counts to `binary`."""
    if not stack:
        makers = (it for it in LIBRARIES if any(name in binary for name in it.compiler_binaries))
        return Source(pool, Line(binary), Line(binary), _compiling(next(makers, None)))
    index = blamed(stack)
    inside = stack[:index] if is_users(stack[index].file) else stack
    if any(frame.file.startswith(("<frozen importlib", OURS)) for frame in inside):
        return Source(pool, Line(""), Line(""), IMPORTING)
    line, inner = (Line(each.file, each.line, each.function) for each in (stack[index], stack[0]))
    return Source(pool, line, inner, max(_patience_with(frame.file) for frame in stack))


def without_checker(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Removes the frames of `check_env` or `check_callable`, and their callers, from a stack."""
    ours = next((at for at, frame in enumerate(stack) if frame.file.startswith(OURS)), 0)
    return stack[:ours] if ours and stack[ours].file.startswith(CHECKS) else stack


def original(frame: Frame) -> Frame:
    """Maps a frame of generated code, or of a notebook's cell, to the line that the user knows."""
    frame = tensorflow_autograph.source_frame(frame)
    file = ipython_shell.cell_name(frame.file)
    return frame if file == frame.file else Frame(file, frame.line, frame.function)


def text_near(file: str, line: int, margin: int = 0) -> str:
    return "".join(linecache.getlines(file)[max(line - 1 - margin, 0) : line + margin]).strip()


def shown_line(file: str, line: int) -> str | None:
    """A source line for a report: with its secrets masked, and shortened."""
    return "".join(masked_lines(linecache.getlines(file), line, line)).strip()[:200] or None


def function_at(file: str, line: int) -> str:
    """The name of the function around a line. tracemalloc's frames do not have one."""
    around = [name for first, last, name in _functions(file) if first <= line <= last]
    return around[-1] if around else "<module>"


@lru_cache(maxsize=32)
def _functions(file: str) -> list[tuple[int, int, str]]:
    return sorted(
        (node.lineno, node.end_lineno or node.lineno, node.name)
        for node in ast.walk(statements.parse(file))
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
    )
