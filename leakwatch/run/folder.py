"""A run's folder: which one is ours to write in, and what to do with the files that are there."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from pathlib import Path

import psutil

from leakwatch.outputs import history, report_file
from leakwatch.outputs.ignore_rules import DEFAULT_FOLDER, make_folder
from leakwatch.outputs.tensorboard.events import EVENTS_SUFFIX
from leakwatch.support.clock import timestamp
from leakwatch.support.files import opener, read_plain, touch

if sys.platform != "win32":
    import fcntl

_LOCK = ".leakwatch.lock"
_LONGEST_LOCK_BYTES = 1000
FLIGHT_FOLDER = ".leakwatch.flight"
# A run on another host that has written nothing for this long is taken for killed.
SILENT_SECONDS = 120

_held: set[tuple[int, Path]] = set()  # by this process's runs
_numbers = count(1)


def _run_name() -> str:
    number = next(_numbers)
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}" + (f"-{number}" if number > 1 else "")


@cache
def _name_of_process(pid: int) -> str:
    return _run_name()


def default_path(name: str | None = None) -> Path:
    """All the watches of a process share one."""
    return Path(DEFAULT_FOLDER, name or _name_of_process(os.getpid())).absolute()


class Folder:
    """A finished run's files are moved aside. A folder that a live run holds, or in which a
    stranger's file has one of our names, is left to them, and a subfolder is used instead.

    The lock file has the run's name and, while it is live, its process. No descriptor stays open on it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._name = ""
        self._lock_text = b""

    def claim(self) -> Path:
        """Called before each report, since anything may have happened to the folder."""
        with contextlib.suppress(OSError):  # it may be deleted at this very moment
            return self._claim()
        return self._claim()

    def claim_if_free(self, keeps_files: bool) -> bool:
        """This very folder or none. With `keeps_files`, it carries on with those that are there."""
        self._name = self._name or _run_name()
        make_folder(self.path)
        if not ((self._lock_text and self._is_ours()) or self._take(keeps_files)):
            self._forget()
            return False
        touch(self.path / _LOCK)
        return True

    def write(self, output: Callable[[Path], object]) -> None:
        """An output that fails is tried once more, since the folder may just have been deleted."""
        try:
            output(self.path)
        except OSError:
            output(self.claim())

    def _claim(self) -> Path:
        self._name = self._name or _run_name()
        while True:
            make_folder(self.path)
            is_ours = self._is_ours()
            if has_strangers_files(self.path):
                if is_ours:
                    self._move_out(self.path / f"run-{self._name}")
            elif (is_ours and self._lock_text) or self._take():
                touch(self.path / _LOCK)
                return self.path
            self._forget()
            self.path /= f"run-{self._name}"

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self._lock_text and self._is_ours():
                with open(self.path / _LOCK, "r+b", buffering=0, opener=opener) as lock:
                    lock.truncate(len(self._name))
        self._forget()

    def _forget(self) -> None:
        if self._lock_text:  # otherwise another run of this process may hold it
            _held.discard((os.getpid(), self.path.resolve()))
        self._lock_text = b""

    def _is_ours(self) -> bool:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return read_plain(self.path / _LOCK, _LONGEST_LOCK_BYTES) == (
                self._lock_text or self._name.encode()
            )
        return False

    def _take(self, keeps_files: bool = False) -> bool:
        if _is_planted(self.path / _LOCK):
            return False
        with _locked(self.path / _LOCK) as lock:
            if lock is None:
                return False
            earlier, _, holder = (
                os.read(lock, _LONGEST_LOCK_BYTES).decode(errors="replace").partition("\n")
            )
            if earlier != self._name:
                if _is_live(holder, self.path):
                    return False
                if not keeps_files:
                    _move_aside(self.path, earlier)
            started = psutil.Process().create_time()
            self._lock_text = f"{self._name}\n{_machine()} {os.getpid()} {started}".encode()
            os.lseek(lock, 0, os.SEEK_SET)
            os.ftruncate(lock, os.write(lock, self._lock_text))
        _held.add((os.getpid(), self.path.resolve()))
        return True

    def _move_out(self, subfolder: Path) -> None:
        make_folder(subfolder)
        history.move_ours(self.path, subfolder)
        report = [] if report_file.is_foreign(self.path) else [self.path / report_file.REPORT]
        for file in (*report, *_events(self.path), self.path / FLIGHT_FOLDER, self.path / _LOCK):
            with contextlib.suppress(FileNotFoundError):
                file.rename(subfolder / file.name)


def _is_planted(lock: Path) -> bool:
    """The lock is written in place, so a hard link would do as much harm as a symbolic one."""
    with contextlib.suppress(FileNotFoundError):
        status = lock.lstat()
        return not stat.S_ISREG(status.st_mode) or status.st_nlink > 1
    return False


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int | None]:
    """None while another run claims the folder, or for as long as one of version 0.1.0 lives."""
    descriptor = opener(path, os.O_RDWR | os.O_CREAT)
    try:
        is_taken = False
        try:
            if sys.platform != "win32":
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other: the file system has no locks
            is_taken = error.errno in (errno.EACCES, errno.EAGAIN)
        yield None if is_taken else descriptor
    finally:
        os.close(descriptor)


def _machine() -> str:
    """Within which a pid means one process."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def has_strangers_files(folder: Path) -> bool:
    return report_file.is_foreign(folder) or history.is_foreign(folder)


def _holder(folder: Path) -> str:
    with contextlib.suppress(OSError):
        return (
            read_plain(folder / _LOCK, _LONGEST_LOCK_BYTES)
            .decode(errors="replace")
            .partition("\n")[2]
        )
    return ""


def is_held(folder: Path) -> bool:
    """By a live run."""
    return _is_live(_holder(folder), folder)


def is_abandoned(folder: Path, updated: float) -> bool:
    """For a run whose report, of the Unix time `updated`, says that it goes on."""
    holder = _holder(folder)
    return not _is_live(holder, folder) if holder else timestamp() - updated > SILENT_SECONDS


def _is_live(holder: str, folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, psutil.NoSuchProcess):
        machine, pid, started = holder.rsplit(" ", 2)
        if machine != _machine():
            return timestamp() - timestamp((folder / _LOCK).stat().st_mtime) < SILENT_SECONDS
        if int(pid) == os.getpid():
            return (os.getpid(), folder.resolve()) in _held
        with contextlib.suppress(psutil.AccessDenied):  # another user's, which we cannot see
            process = psutil.Process(int(pid))
            is_the_same = abs(process.create_time() - float(started)) < 5  # pids are reused
            return is_the_same and process.status() != psutil.STATUS_ZOMBIE
        return True
    return False


def _events(folder: Path) -> list[Path]:
    return list(folder.glob(f"events.out.*{EVENTS_SUFFIX}"))


def _move_aside(folder: Path, name: str) -> None:
    files = [
        folder / report_file.REPORT,
        folder / history.HISTORY,
        folder / FLIGHT_FOLDER,
        *_events(folder),
    ]
    if files := [file for file in files if os.path.lexists(file)]:
        base = f"run-{name if name.replace('-', '').isdecimal() else 'earlier'}"
        places = (folder / (f"{base}.{number}" if number else base) for number in count())
        aside = next(place for place in places if not os.path.lexists(place))
        aside.mkdir()
        for file in files:
            file.rename(aside / file.name)
