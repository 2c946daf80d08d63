"""A run's folder, and the `report.json` in it."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import sys
import time
from itertools import count
from pathlib import Path

from leakwatch.report import Report

REPORT = "report.json"
HISTORY = "history.jsonl"
EVENTS_SUFFIX = ".leakwatch"
_LOCK = ".leakwatch.lock"

# A process's own locks never conflict with each other, so it keeps a list of them.
_held: set[tuple[int, Path]] = set()
_numbers = count(1)


def _run_name() -> str:
    number = next(_numbers)
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}" + (f"-{number}" if number > 1 else "")


def default_path(name: str | None = None) -> Path:
    return Path("leakwatch_logs", name or _run_name()).absolute()


class Folder:
    """A folder that a live run holds is left to it; a finished run's files are moved aside."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._name = ""
        self._lock: int | None = None

    def claim(self) -> Path:
        while self._lock is None:
            self._name = self._name or _run_name()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = _try_lock(self.path.resolve())
            if self._lock is None:
                self.path /= f"run-{self._name}"
            elif (earlier := os.read(self._lock, 100).decode(errors="replace")) != self._name:
                _move_aside(self.path, earlier)
                os.lseek(self._lock, 0, os.SEEK_SET)
                os.ftruncate(self._lock, os.write(self._lock, self._name.encode()))
        return self.path

    def release(self) -> None:
        if self._lock is not None:
            _held.discard((os.getpid(), self.path.resolve()))
            os.close(self._lock)
            self._lock = None


def _try_lock(folder: Path) -> int | None:
    if (os.getpid(), folder) in _held:
        return None
    descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(
                descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB
            )  # forked workers do not inherit it
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # any other: the file system has no locks
            os.close(descriptor)
            return None
    _held.add((os.getpid(), folder))
    return descriptor


def _move_aside(folder: Path, name: str) -> None:
    files = [folder / REPORT, folder / HISTORY, *folder.glob(f"events.out.*{EVENTS_SUFFIX}")]
    if files := [file for file in files if file.exists()]:
        base = f"run-{name if name.replace('-', '').isdecimal() else 'earlier'}"
        places = (folder / (f"{base}.{number}" if number else base) for number in count())
        aside = next(place for place in places if not place.exists())
        aside.mkdir()
        for file in files:
            file.rename(aside / file.name)


def write_report(folder: Path, report: Report) -> None:
    draft = folder / f".report.{os.getpid()}.tmp"
    try:
        draft.write_bytes(report.to_json().encode())
        draft.replace(folder / REPORT)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def read_report(folder: Path) -> Report:
    path = folder / REPORT
    try:
        return Report.from_dict(json.loads(path.read_bytes()))
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not a leakwatch report ({error!r})") from None


def append(path: Path, data: bytes) -> None:
    """All of a record or, on a full disk, none of it: half of one would hide those after it."""
    with open(path, "ab", buffering=0) as file:
        size = file.tell()
        if file.write(data) < len(data):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
