"""From native return addresses to the library and function that asked for memory."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import struct
import sys
from collections.abc import Sequence
from functools import lru_cache

from leakwatch.files import opener

_RUNTIME = re.compile(r"lib(c|stdc\+\+|c\+\+|gcc_s|pthread|jemalloc|tcmalloc\w*)[.-]")
_FOREIGN_CALLS = re.compile(r"libffi|_ctypes|_cffi_backend")
_INTERPRETER = re.compile(r"(lib)?python[\d.]*(\.so.*)?$")
# Containers and allocator wrappers: the function that called them is the one to name.
_PLUMBING = re.compile(
    r"^(std|__gnu_cxx|Eigen::internal)::|^operator new|^c10::.*([aA]lloc|intrusive_ptr|make_storage)"
    r"|(^|::)_*(x|aligned_|Aligned|safe_|checked_|default_)?([mMcC]|[rR]e)alloc$"
)
_SYMBOL_TABLE, _FUNCTION = 2, 2


class _Info(ctypes.Structure):
    _fields_ = (
        ("path", ctypes.c_char_p),
        ("base", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_size_t),
    )


@lru_cache(maxsize=1)
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _locate(address: int) -> tuple[str, int, bytes | None]:
    info = _Info()
    # A return address can lie just past the end of its function.
    if not _process().dladdr(ctypes.c_void_p(address - 1), ctypes.byref(info)):
        return "", address, None
    return os.fsdecode(info.path), info.base, info.name


@lru_cache(maxsize=4096)
def path_at(address: int) -> str:
    return _locate(address)[0]


def library_at(address: int) -> str:
    return os.path.basename(path_at(address)) or "compiled code"


def is_interpreter(library: str) -> bool:
    # The loader names the main program by its first argument, which Ray rewrites.
    return bool(_INTERPRETER.match(library)) or library == _interpreter()


@lru_cache(maxsize=1)
def _interpreter() -> str:
    return library_at(
        (ctypes.cast(ctypes.pythonapi.PyObject_Malloc, ctypes.c_void_p).value or 0) + 1
    )


def requester(addresses: Sequence[int]) -> str | None:
    """`library: function` for the innermost frame that is not plumbing; None for Python itself."""
    fallback = None
    for address in addresses:
        library = library_at(address)
        if is_interpreter(library):
            if (_locate(address)[2] or b"").startswith(b"_PyEval"):
                break
        elif not _RUNTIME.match(library):
            function = _function_at(address)
            named = f"{library}: {function}" if function else library
            if not _PLUMBING.search(function):
                # A wrapper that Python calls directly is the library's own function after all.
                return fallback if fallback and _FOREIGN_CALLS.match(library) else named
            fallback = fallback or named
    return fallback


@lru_cache(maxsize=512)
def _function_at(address: int) -> str:
    path, base, name = _locate(address)
    if name is None and path:
        name = _private_symbol(path, address - 1 - base)
    return _readable(name) if name else ""


def _private_symbol(path: str, offset: int) -> bytes | None:
    """The loader knows only exported names; a static function's is in the file's symbol table."""
    try:
        with (
            open(path, "rb", opener=opener) as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf,
        ):
            (start,), (size, count) = (
                struct.unpack_from("Q", elf, 40),
                struct.unpack_from("HH", elf, 58),
            )
            sections = [
                struct.unpack_from("4xI16xQQI", elf, start + size * n) for n in range(count)
            ]
            for kind, first, length, link in sections:
                for chunk in (
                    range(first, first + length, 24 * 4096) if kind == _SYMBOL_TABLE else ()
                ):
                    entries = elf[chunk : min(chunk + 24 * 4096, first + length)]
                    for name, info, value, extent in struct.iter_unpack("IB3xQQ", entries):
                        if value <= offset < value + extent and info & 15 == _FUNCTION:
                            text = sections[link][1] + name
                            return elf[text : elf.find(b"\0", text)]
    except (OSError, ValueError, struct.error):  # replaced or deleted since it was loaded
        return None
    return None


def _readable(symbol: bytes) -> str:
    """Demangled, without return type, template arguments, parameters or compiler suffix."""
    name = symbol.partition(b".")[0].decode(errors="replace")
    if name.startswith("_Z") and sys.platform == "linux":
        name = _demangled(name).replace("(anonymous namespace)::", "")
        while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
            name = shorter
        name = re.sub(r"^.* (?!new)", "", name.partition("(")[0].strip())
    return name


@lru_cache(maxsize=1)
def _demangler() -> ctypes._NamedFuncPointer:
    """Only if the program has loaded the library: which copy it gets is for it to choose."""
    function = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    return function


def _demangled(name: str) -> str:
    try:
        demangle = _demangler()
    except OSError:
        return name
    text = demangle(name.encode(), None, None, None)
    if text:
        name = ctypes.string_at(text).decode(errors="replace")
        _process().free(ctypes.c_void_p(text))
    return name
