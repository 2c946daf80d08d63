"""Resolves native return addresses to the library and function that asked for memory."""

from __future__ import annotations

import ctypes
import os
import re
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from leakwatch.libraries import LIBRARIES, OBJECT_BINARIES
from leakwatch.probes.demangling import readable
from leakwatch.probes.packages import OURS
from leakwatch.support.extension import native
from leakwatch.support.files import opener

# Enough for the distinct frames of a few hundred stacks.
MOST_CACHED_FRAMES = 4096
# A few milliseconds of work, and 200 KB, between two releases of the GIL.
SYMBOLS_PER_READ = 8192
LONGEST_SYMBOL_BYTES = 16384

_RUNTIME = re.compile(r"(lib(c|stdc\+\+|c\+\+|gcc_s|pthread|jemalloc|tcmalloc\w*)|ld)[.-]")
_FOREIGN_CALLS = re.compile(r"libffi|_ctypes|_cffi_backend")
_INTERPRETER = re.compile(r"(lib)?python[\d.]*t?(\.so.*)?$")
_EVALUATION = ("_PyEval", "_TAIL_CALL_")
# Containers, constructors and allocators. We name the function that called them instead.
_WRAPPER = re.compile(
    r"""
    ^(std|__gnu_cxx|Eigen::internal|alloc|core|hashbrown|__rustc|pyo3::types)::
    | ^(operator\ new|__rust_|__rdl_|__rg_|__Pyx_|_?(mi|je)_|pybind11::array)
    # CUDA's allocators are still named, since they tell which kind of memory it is.
    | ^(?!cu(da)?[A-Z]).*(
        (([mMcCzZ]|[rR]e)alloc|memalign|strn?dup)\w*
        | (?<![dD]e)[aA]lloc(ate)?(?i:_?(aligned|raw|zero|zeroed|safe|external|cache|buffer))*
    )$
    """
    + "".join(f"|{pattern}" for library in LIBRARIES for pattern in library.wrapper_functions),
    re.VERBOSE,
)
# Allocator entry points. What they call within their own library is skipped.
_ALLOCATOR = re.compile(r"^_?(mi|je)_|([mMcC]|[rR]e)alloc(x|_aligned)?$")
_SYMBOL_TABLE, _VARIABLE, _FUNCTION, _FIXED_ADDRESS = 2, 1, 2, 2
_SYMBOL = struct.Struct("IB3xQQ")


class NativeCall(NamedTuple):
    requester: str | None = None  # "library: function"
    stack: tuple[str, ...] = ()  # innermost first
    # The native libraries from the requester outwards, without Python, the C runtime and leakwatch.
    paths: tuple[str, ...] = ()


class _Frame(NamedTuple):
    path: str
    offset: int  # an address within the call instruction, as addr2line takes it
    function: str
    is_python: bool

    @property
    def library(self) -> str:
        return os.path.basename(self.path) or "compiled code"

    @property
    def name(self) -> str:
        return f"{self.library}: {self.function}" if self.function else self.library

    @property
    def entry(self) -> str:
        return f"{self.library}+{self.offset:#x}" if self.path and not self.function else self.name

    @property
    def is_runtime(self) -> bool:
        return self.is_python or bool(_RUNTIME.match(self.library))

    @property
    def is_evaluation(self) -> bool:
        return self.is_python and self.function.startswith(_EVALUATION)

    @property
    def is_foreign_call(self) -> bool:
        return bool(_FOREIGN_CALLS.match(self.library))

    @property
    def is_wrapper(self) -> bool:
        # A stripped NumPy has no names for its constructors, so all its unnamed frames count.
        if not self.function:
            return self.library.startswith(OBJECT_BINARIES)
        return bool(_WRAPPER.search(self.function))


_known: dict[int, _Frame] = {}


def _locate(address: int) -> tuple[str, int, bytes]:
    # A return address can lie just past the end of its function.
    path, base, name = native.symbol(max(address - 1, 0))
    return os.fsdecode(path), base if path else address, name


@lru_cache(maxsize=4096)
def path_at(address: int) -> str:
    return _locate(address)[0]


def library_at(address: int) -> str:
    return os.path.basename(path_at(address)) or "compiled code"


def is_interpreter(library: str) -> bool:
    # The loader names the main program by its first argument, which Ray rewrites.
    return bool(_INTERPRETER.match(library)) or library == _interpreter()


def is_runtime(library: str) -> bool:
    return is_interpreter(library) or bool(_RUNTIME.match(library))


def variable_at(address: int) -> str:
    """As "library: name", or the library alone if it is stripped."""
    return "".join(frame.name for frame in _frames([address + 1]))


@lru_cache(maxsize=1)
def _interpreter() -> str:
    return library_at(
        (ctypes.cast(ctypes.pythonapi.PyObject_Malloc, ctypes.c_void_p).value or 0) + 1
    )


def describe(addresses: Sequence[int]) -> NativeCall:
    """`addresses` are innermost first. All fields are empty if Python itself asked."""
    frames = [frame for frame in _frames(addresses) if not frame.path.startswith(OURS)]
    while frames and frames[-1].is_runtime:
        frames.pop()
    if not frames:
        return NativeCall()
    callers = [frame for frame in frames if not frame.is_runtime]
    first = _requester_index(callers)
    # Code compiled at run time has no library, so use the library of the allocator that it calls.
    owners = callers[first if callers[first].path else max(first - 1, 0) :]
    paths = (frame.path for frame in owners if frame.path and not frame.is_foreign_call)
    stack = tuple(frame.entry for frame in frames)
    return NativeCall(callers[first].name, stack, tuple(dict.fromkeys(paths)))


def _requester_index(callers: Sequence[_Frame]) -> int:
    """The innermost frame that is not a wrapper, or else the wrapper that Python called."""
    inner = takewhile(lambda frame: frame.path == callers[0].path, callers)
    start = max((at for at, it in enumerate(inner) if _ALLOCATOR.search(it.function)), default=0)
    for index, frame in enumerate(callers[start:], start):
        if frame.is_foreign_call:
            return max(index - 1, 0)
        if not frame.is_wrapper:
            return index
    return len(callers) - 1


def _frames(addresses: Sequence[int]) -> list[_Frame]:
    """The frames up to Python's evaluation loop. Those beyond it belong to an outer call."""
    frames: list[tuple[int, _Frame]] = []
    unnamed: dict[str, set[int]] = {}
    for address in addresses:
        frame = _known.get(address) or _exported(address)
        if frame.is_evaluation:
            break
        if frame.path and not frame.function and address not in _known:
            unnamed.setdefault(frame.path, set()).add(frame.offset)
        frames.append((address, frame))
    private = {path: _private_symbols(path, offsets) for path, offsets in unnamed.items()}
    named = []
    for address, frame in frames:
        if symbol := private.get(frame.path, {}).get(frame.offset):
            frame = frame._replace(function=readable(symbol))
        _known[address] = frame
        named.append(frame)
    if len(_known) > MOST_CACHED_FRAMES:
        _known.clear()
    return list(takewhile(lambda frame: not frame.is_evaluation, named))


def _exported(address: int) -> _Frame:
    path, base, symbol = _locate(address)
    is_python = bool(path) and is_interpreter(os.path.basename(path))
    if is_python and ".so" not in os.path.basename(path):
        path = os.path.realpath("/proc/self/exe")
        # The symbols of a program that is linked to a fixed address are not relative to its start.
        if ctypes.c_uint16.from_address(base + 16).value == _FIXED_ADDRESS:
            base = 0
    function = readable(symbol.decode(errors="replace")) if symbol else ""
    return _Frame(path, address - 1 - base, function, is_python)


def _private_symbols(path: str, offsets: Iterable[int]) -> dict[int, str]:
    """Names static functions from the file's symbol table, since the loader knows only exported ones."""
    found = {}
    # The file may have been replaced or deleted since it was loaded.
    with (
        suppress(OSError, ValueError, IndexError, OverflowError, struct.error),
        open(path, "rb", buffering=0, opener=opener) as file,
    ):
        elf = file.fileno()
        start, size, count = struct.unpack("40xQ10xHH", os.pread(elf, 62, 0))
        table = os.pread(elf, size * count, start)
        sections = [struct.unpack_from("4xI16xQQI", table, size * n) for n in range(count)]
        for kind, first, length, link in sections:
            if kind == _SYMBOL_TABLE:
                for offset, name in _functions_around(offsets, elf, first, first + length):
                    text = os.pread(elf, LONGEST_SYMBOL_BYTES, sections[link][1] + name)
                    found[offset] = text.partition(b"\0")[0].decode(errors="replace")
    return found


def _functions_around(
    offsets: Iterable[int], elf: int, start: int, end: int
) -> Iterator[tuple[int, int]]:
    """Pairs each offset with the position of its function's name, in one pass over a symbol table."""
    wanted = sorted(offsets)
    step = _SYMBOL.size * SYMBOLS_PER_READ
    for chunk in range(start, end, step):
        entries = os.pread(elf, min(step, end - chunk), chunk)
        for name, info, value, extent in _SYMBOL.iter_unpack(entries):
            if info & 15 in (_FUNCTION, _VARIABLE):
                at = bisect_left(wanted, value)
                while at < len(wanted) and wanted[at] < value + extent:
                    yield wanted.pop(at), name
        if not wanted:
            return
