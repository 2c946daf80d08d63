"""`report.json`: written whole or not at all, and never over a stranger's file of that name."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import sys
from pathlib import Path

from leakwatch.model.codec import from_plain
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


class NotAReport(ValueError):
    """The file is damaged, or someone else's."""


def starts_like_ours(data: bytes) -> bool:
    return bool(_OUR_START.match(data))


def is_foreign(folder: Path, name: str = REPORT) -> bool:
    try:
        if starts_like_ours(read_plain(folder / name, 100)):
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
        if is_foreign(folder):
            return False
        # The program may write its own at this very moment. After a swap it is still there to see.
        if not _swap(draft, path):
            draft.replace(path)
        elif is_foreign(folder, draft.name):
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
    path = folder / REPORT  # DVC and others store it as a link
    return parse_report(read_plain(os.path.realpath(path)), str(path))


def parse_report(data: bytes, name: str) -> Report:
    try:
        report = Report.from_dict(from_plain(dict, json.loads(data), "a report"))
    except (KeyError, TypeError, RecursionError, json.JSONDecodeError, UnicodeDecodeError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise NotAReport(f"{name} is not a leakwatch report: {reason}") from None
    if not report.processes:
        raise NotAReport(f"{name} is not a leakwatch report: it lists no process")
    return report
