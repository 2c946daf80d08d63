"""`report.json`: written whole or not at all, and never over a stranger's file of that name."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import json
import math
import os
import re
import sys
import types
import typing
from functools import cache
from pathlib import Path
from typing import Any, Literal

from leakwatch.model.readings import MIB
from leakwatch.outputs.output import Update
from leakwatch.report import Report
from leakwatch.support.files import read_plain, write_bytes

REPORT = "report.json"
_OUR_START = re.compile(rb'\W*format"\s*:\s*\d+\s*,\s*"verdict"')
_OUR_KEYS = {"format", "verdict", "findings", "processes"}
_LARGEST_RESAVED_BYTES = 4 * MIB  # a stranger's file may be of any size
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None


def is_strangers(folder: Path, name: str = REPORT) -> bool:
    try:
        if _OUR_START.match(read_plain(folder / name, 100)):
            return False
        # Ours too, if another tool has saved it again with its keys sorted, or as UTF-16.
        stored = json.loads(read_plain(folder / name, _LARGEST_RESAVED_BYTES))
        return not (isinstance(stored, dict) and stored.keys() >= _OUR_KEYS)
    except FileNotFoundError:
        return False
    except (PermissionError, ValueError, RecursionError):
        return True


class ReportWriter:
    def write(self, folder: Path, update: Update) -> None:
        if not write_report(folder, update.report):
            raise FileExistsError(f"{folder / REPORT} is not leakwatch's")


def write_report(folder: Path, report: Report) -> bool:
    """False if the name has become a stranger's."""
    draft, path = folder / f".report.{os.getpid()}.tmp", folder / REPORT
    try:
        write_bytes(draft, report.to_json().encode())
        if is_strangers(folder):
            return False
        # The program may write its own at this very moment. After a swap it is still there to see.
        if not _swap(draft, path):
            draft.replace(path)
        elif is_strangers(folder, draft.name):
            draft.replace(path)
            return False
        return True
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _swap(first: Path, second: Path) -> bool:
    """False where the second is missing, or the file system cannot do it."""
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return _renameat2 is not None and _renameat2(*arguments) == 0


def read_report(folder: Path) -> Report:
    path = folder / REPORT
    try:
        stored = json.loads(read_plain(os.path.realpath(path)))  # DVC and others store it as a link
        _check(stored, dict, "a report")
        _check(stored["format"], int, "format")
        report = Report.from_dict(stored)
        _check(report, Report, "the report")
    except (KeyError, TypeError, RecursionError, json.JSONDecodeError, UnicodeDecodeError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{path} is not a leakwatch report: {reason}") from None
    if not report.processes:
        raise ValueError(f"{path} is not a leakwatch report: it lists no process")
    return report


_fields_of = cache(typing.get_type_hints)


def _check(value: Any, expected: Any, name: str) -> None:
    """Raises TypeError, with the key's name, unless a value is as `leakwatch.report` declares it."""
    form, parts = typing.get_origin(expected), typing.get_args(expected)
    if form in (types.UnionType, typing.Union):  # always something or None
        return None if value is None else _check(value, parts[0], name)
    if form is Literal:
        # A later release may add a kind or a resource within this format.
        fits = value in parts or (name in ("kind", "resource") and isinstance(value, str))
    elif form is tuple:
        fits = isinstance(value, tuple) and (parts[-1] is ... or len(value) == len(parts))
        for at, item in enumerate(value if fits else ()):
            _check(item, parts[0 if parts[-1] is ... else at], name)
    elif expected in (int, float):
        fits = isinstance(value, (int, float)) and abs(value) < 1e30 and math.isfinite(value)
    elif fits := isinstance(value, expected):
        for key, kind in _fields_of(expected).items() if dataclasses.is_dataclass(value) else ():
            _check(getattr(value, key), kind, key)
    if not fits:
        raise TypeError(f"{name} cannot be {repr(value)[:40]}")
    return None
