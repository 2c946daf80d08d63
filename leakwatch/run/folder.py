"""A run's folder: which one is ours to write in, and what to do with the files that are there."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from leakwatch.outputs import history, report_file
from leakwatch.outputs.blocks_file import BLOCKS
from leakwatch.outputs.ignore_rules import DEFAULT_FOLDER, make_folder
from leakwatch.outputs.tensorboard.events import EVENTS_SUFFIX
from leakwatch.probes import liveness
from leakwatch.report import Report, State
from leakwatch.support.clock import timestamp
from leakwatch.support.files import opener, read_plain, touch
from leakwatch.trackers import NOTES
from leakwatch.transports.flight_files import FLIGHT_FOLDER

if sys.platform != "win32":
    import fcntl

_LOCK = ".leakwatch.lock"
_LONGEST_LOCK_BYTES = 1000

_held: set[tuple[int, Path]] = set()  # by this process's runs
_numbers = count(1)


def _run_name() -> str:
    number = next(_numbers)
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}" + (f"-{number}" if number > 1 else "")


@cache
def _name_of_process(pid: int) -> str:
    return _run_name()


def default_path(name: str | None = None) -> Path:
    """The default folder, which all the watches of a process share."""
    return Path(DEFAULT_FOLDER, name or _name_of_process(os.getpid())).absolute()


class Folder:
    """A finished run's files are moved aside. A folder that a live run holds, or in which a
    stranger's file has one of our names, is left to them, and a subfolder is used instead.

    The lock file has the run's name and, while it is live, its process's identity and its job's name.
    No descriptor stays open on it.
    """

    def __init__(self, path: Path, job: str = "") -> None:
        self.path, self._job = path, job
        self.moved_aside: Path | None = None  # where the files of the run before have gone
        self._name = ""
        self._lock_text, self._has_held = b"", False

    def claim(self) -> Path:
        """Makes and locks the folder, or a subfolder. Called before each report, as it may be gone."""
        with contextlib.suppress(OSError):  # it may be deleted at this very moment
            return self._claim()
        return self._claim()

    def claim_if_free(self, keeps_files: bool) -> bool:
        """Takes this folder, and never a subfolder. With `keeps_files`, its files are not moved aside."""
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
            if has_foreign_files(self.path):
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
            text = os.read(lock, _LONGEST_LOCK_BYTES)
            if _lives(holder_of(self.path, text)):
                return False
            # A run in another container may have the very same name, so the name alone is no proof.
            earlier = text.decode(errors="replace").partition("\n")[0]
            if not (keeps_files or (self._has_held and earlier == self._name)):
                self.moved_aside = _move_aside(self.path, earlier)
            self._has_held = True
            self._lock_text = f"{self._name}\n{liveness.own_identity()}\n{self._job}".encode()
            os.lseek(lock, 0, os.SEEK_SET)
            os.ftruncate(lock, os.write(lock, self._lock_text))
        _held.add((os.getpid(), self.path.resolve()))
        return True

    def _move_out(self, subfolder: Path) -> None:
        make_folder(subfolder)
        history.move_ours(self.path, subfolder)
        report = [] if report_file.is_foreign(self.path) else [self.path / report_file.REPORT]
        hidden = (self.path / name for name in (BLOCKS, FLIGHT_FOLDER, NOTES, _LOCK))
        for file in (*report, *_events(self.path), *hidden):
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
    """Yields the lock file's descriptor, or None while another run is claiming the folder."""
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


def has_foreign_files(folder: Path) -> bool:
    return report_file.is_foreign(folder) or history.is_foreign(folder)


class Holder(NamedTuple):
    """The run that has claimed a folder, and has not released it."""

    identity: str
    job: str
    exists: bool | None
    heard_at: float


def holder_of(folder: Path, lock_text: bytes | None = None) -> Holder | None:
    with contextlib.suppress(OSError):
        text = read_plain(folder / _LOCK, _LONGEST_LOCK_BYTES) if lock_text is None else lock_text
        _, identity, job, *_ = (*text.decode(errors="replace").split("\n"), "", "")
        if identity == liveness.own_identity():  # it may have run another program since
            exists: bool | None = (os.getpid(), folder.resolve()) in _held
        else:
            exists = liveness.exists(identity, folder / FLIGHT_FOLDER)
        if identity:
            return Holder(identity, job, exists, timestamp((folder / _LOCK).stat().st_mtime))
    return None


def _lives(holder: Holder | None) -> bool:
    return holder is not None and liveness.state_of(holder.exists, holder.heard_at) != "killed"


def is_held(folder: Path) -> bool:
    return _lives(holder_of(folder))


def is_another_jobs(folder: Path, job: str) -> bool:
    holder = holder_of(folder)
    return bool(job and holder and holder.job not in ("", job) and _lives(holder))


def state_of_run(folder: Path, last: Report) -> State:
    """Whether a run whose last report says `running` is running, silent or killed."""
    holder, updated = holder_of(folder), last.updated or 0
    if holder is None:
        exists = liveness.exists(last.processes[0].identity, folder / FLIGHT_FOLDER)
        return liveness.state_of(exists, updated)
    # Another host's clock may be wrong, so its lock's time counts, which is the disk's.
    return liveness.state_of(holder.exists, updated if holder.exists else holder.heard_at)


def latest_beside(folder: Path) -> Path | None:
    """The folder of the previous run, if this is a default folder, which is new for each run."""
    with contextlib.suppress(OSError, ValueError):
        if folder.parent.name == DEFAULT_FOLDER:
            reports = set(folder.parent.glob(f"*/{report_file.REPORT}")) - {
                folder / report_file.REPORT
            }
            return max(reports, key=lambda path: path.stat().st_mtime).parent
    return None


def _events(folder: Path) -> list[Path]:
    return list(folder.glob(f"events.out.*{EVENTS_SUFFIX}"))


def _move_aside(folder: Path, name: str) -> Path | None:
    files = [
        folder / report_file.REPORT,
        folder / history.HISTORY,
        folder / BLOCKS,
        folder / FLIGHT_FOLDER,
        folder / NOTES,
        *_events(folder),
    ]
    if files := [file for file in files if os.path.lexists(file)]:
        base = f"run-{name if name.replace('-', '').isdecimal() else 'earlier'}"
        places = (folder / (f"{base}.{number}" if number else base) for number in count())
        aside = next(place for place in places if not os.path.lexists(place))
        aside.mkdir()
        for file in files:
            file.rename(aside / file.name)
        return aside
    return None
