"""Which installed distribution a file or a module belongs to, by the metadata beside it."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from functools import cache, lru_cache
from itertools import islice
from types import ModuleType

from leakwatch.report import Package
from leakwatch.support.files import read_bytes

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
# No environment has this many entries, but a folder of data can have millions.
MOST_ENTRIES = 10_000
# The name and the version come before the description, which can be long.
HEADER_BYTES = 8192

_TOP_LEVEL = re.compile(r'\n"?([^/,\n]+)')
_CODE = re.compile(r'\n"?([^,\n]+\.(?:py|pyx|pxi|so[.\d]*))"?,')
_EDITABLE = re.compile(r'"editable":\s*true')
_ENTRY_POINT = re.compile(rb"^from ([\w.]+) import", re.MULTILINE)
_OUR_METADATA = re.compile(r"/leakwatch_ml-([^/]+)\.dist-info$")
# A lazy module runs its code on any attribute lookup, even that of `__dict__`.
_namespace_of = vars(ModuleType)["__dict__"].__get__


def of_file(path: str) -> Package | None:
    """The package of a file. None for the standard library, user code, editable installs and leakwatch."""
    if path.endswith((".pyx", ".pxi")) and not os.path.isabs(path):
        return _of_cython_source(path)
    found = _find(path)
    return _package(found[0]) if found else None


def of_module(name: str) -> Package | None:
    """The package of the longest prefix of a dotted name that is a loaded module."""
    while name:
        if file := _file_of(name):
            return of_file(file)
        name = name.rpartition(".")[0]
    return None


def of_script(path: str) -> Package | None:
    """The package that installed a command, such as `bin/torchrun`, by the module that it imports."""
    with contextlib.suppress(OSError):
        if os.path.basename(os.path.dirname(path)) == "bin":
            imported = _ENTRY_POINT.search(read_bytes(path, HEADER_BYTES))
            return of_module(imported[1].decode()) if imported else None
    return None


@cache
def our_own() -> Package | None:
    for folder in (os.path.dirname(OURS.rstrip(os.sep)), *sys.path):
        for metadata in _metadata_in(str(folder)):
            if found := _OUR_METADATA.search(metadata):
                return Package("leakwatch-ml", found[1])
    return None


def top_level(path: str) -> str | None:
    """The first part of an installed file's path, from the folder that it was installed into."""
    found = _find(path)
    return found[1] if found else None


def _file_of(name: str) -> str:
    module = sys.modules.get(name)
    file = _namespace_of(module).get("__file__") if issubclass(type(module), ModuleType) else None
    return file if type(file) is str else ""


def _of_cython_source(path: str) -> Package | None:
    """A Cython source path refers to the build machine, so match it against the loaded extensions."""
    source = "/" + os.path.splitext(path)[0]
    same_name, same_folder = [], []
    for name in list(sys.modules):
        if type(name) is str and (file := _file_of(name)).endswith(".so"):
            module = "/" + name.replace(".", "/")
            if path.endswith(".pyx") and (module.endswith(source) or source.endswith(module)):
                same_name.append(file)
            elif "." in name and f"{os.path.dirname(module)}/" in source:
                same_folder.append(file)
    found = {of_file(file) for file in same_name or same_folder}
    return found.pop() if len(found) == 1 else None


@lru_cache(maxsize=1024)
def _find(path: str) -> tuple[str, str] | None:
    """The metadata folder that lists a file, and the file's top-level name."""
    if not path or path.startswith("<"):
        return None
    try:
        # Some installers link each file to a store, so links are followed only as a last resort.
        return _search_above(os.path.abspath(path)) or _search_above(os.path.realpath(path))
    except (OSError, ValueError):  # the working directory is gone, or this is no path at all
        return None


def _search_above(path: str) -> tuple[str, str] | None:
    if path.startswith(OURS):
        return None
    folder = path
    while folder != (folder := os.path.dirname(folder)):
        if candidates := _metadata_in(folder):
            relative = path[len(folder) :].lstrip("/")
            if metadata := _owner(relative, candidates):
                return metadata, relative.partition("/")[0]
    return None


def _owner(relative: str, candidates: tuple[str, ...]) -> str | None:
    top = relative.partition("/")[0]
    module = top.partition(".")[0]
    # Try the distributions named like the module first, which usually saves reading other file lists.
    likely = f"/{module.lower()}"
    for each in sorted(candidates, key=lambda it: likely not in it[it.rfind("/") :].lower()):
        if top in _top_levels(each) and f"\n{relative}\n" in _code_files(each):
            return each
    eggs = [each for each in candidates if module in _egg_modules(each)]
    return eggs[0] if len(eggs) == 1 else None


@lru_cache(maxsize=1024)
def _metadata_in(folder: str) -> tuple[str, ...]:
    # A build leaves an egg-info in the user's own source tree, with no version in its name.
    egg = r"\.egg-info" if folder.endswith("-packages") else r"-\d.*\.egg-info"
    is_metadata = re.compile(rf"(\.dist-info|{egg})$").search
    try:
        with os.scandir(folder) as entries:
            return tuple(it.path for it in islice(entries, MOST_ENTRIES) if is_metadata(it.name))
    except OSError:
        return ()


@lru_cache(maxsize=2048)
def _top_levels(metadata: str) -> tuple[str, ...]:
    return tuple({match[1] for match in _TOP_LEVEL.finditer(_read(metadata, "RECORD"))})


@lru_cache(maxsize=32)
def _code_files(metadata: str) -> str:
    """The distribution's code files as one string, which for torch is a tenth of its RECORD's size."""
    names = (match[1] for match in _CODE.finditer(_read(metadata, "RECORD")))
    return "\n".join(["", *names, ""])


@lru_cache(maxsize=2048)
def _egg_modules(metadata: str) -> tuple[str, ...]:
    """The top-level modules of an egg-info, or of a dist-info whose RECORD has been removed."""
    return () if _top_levels(metadata) else tuple(_read(metadata, "top_level.txt").split())


@lru_cache(maxsize=256)
def _package(metadata: str) -> Package | None:
    file = "METADATA" if metadata.endswith(".dist-info") else "PKG-INFO"
    header = _read(metadata, file, HEADER_BYTES)
    name, version = (re.search(rf"\n{key}: *(\S+)", header) for key in ("Name", "Version"))
    if not name or not version or _EDITABLE.search(_read(metadata, "direct_url.json")):
        return None
    return Package(name[1], version[1])


def _read(metadata: str, name: str, most: int = -1) -> str:
    """A metadata file's text, with a newline in front so that every line starts with one."""
    try:
        return "\n" + os.fsdecode(read_bytes(os.path.join(metadata, name), most))
    except OSError:
        return ""
