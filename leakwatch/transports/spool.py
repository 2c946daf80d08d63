"""A private temporary folder through which a run's processes on one host talk.

The main process keeps the step count there, and each worker its latest report. Nobody ever
waits for anybody, so a dead or stuck process cannot hang another.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import struct
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from leakwatch.attach.entry import knock_path
from leakwatch.probes import procfs
from leakwatch.report import Report
from leakwatch.support.clock import timestamp
from leakwatch.support.files import opener, read_bytes, write_bytes

ABANDONED_SECONDS = 3600
_CLOCK = struct.Struct("qqi??qqq")

_first_owners: dict[str, int] = {}  # of each spool, as this process first saw it


class Clock(NamedTuple):
    step: int = 0  # first, where the recorder's thread reads it
    cycle: int = 0
    workers: int = 1
    counts_steps: bool = False
    is_open: bool = True
    run: int = 0  # the same for each call of a callback that is used again
    room_bytes: int = -1  # each process's part of what is left under the limit, if that is known
    look_bytes: int = 0  # what each may take to look for its largest holders, when it should


@cache
def _temporary_folder() -> str:
    """`gettempdir` would keep its answer for the program too, which may yet set TMPDIR."""
    return tempfile.tempdir or tempfile._get_default_tempdir()  # type: ignore[attr-defined]


def _is_this_users(path: str | Path) -> bool:
    """The name itself, and not what it leads to: anyone may make a link in /tmp or /dev/shm."""
    with contextlib.suppress(OSError):
        return not hasattr(os, "geteuid") or os.lstat(path).st_uid == os.geteuid()
    return False


def _spools(pid: int | str) -> list[Path]:
    found = Path(_temporary_folder()).glob(f"leakwatch-spool-{pid}-*")
    return [path for path in found if _is_this_users(path)]


def _is_there(spool: str) -> bool:
    """Once a run has removed its spool, another user may put something else under that name."""
    with contextlib.suppress(OSError):
        status = os.lstat(spool)
        # Compared with the first owner, since on NFS even our own files may not have our id.
        first_owner = _first_owners.setdefault(spool, status.st_uid)
        return stat.S_ISDIR(status.st_mode) and status.st_uid == first_owner
    return False


def owner_of(spool: str | Path) -> int:
    return int(Path(spool).name.split("-")[2])


def nearest_spool(pid: int) -> str | None:
    """That of this process or, if it hosts no run, of its nearest ancestor that does."""
    pids = (pid, *procfs.ancestors(pid))
    return next((str(spool) for each in pids for spool in _spools(each)), None)


def find_ancestors_spool() -> str | None:
    return nearest_spool(os.getppid())


def _apart_path(pid: int) -> str:
    return knock_path(f"{pid}-apart")


def stands_apart(pid: int) -> bool:
    """Whether it reports for itself and its descendants, so that its ancestors leave them alone."""
    if os.path.exists(link := _apart_path(pid)):
        with contextlib.suppress(OSError, psutil.Error):  # only that process's user may say so
            return bool(os.lstat(link).st_uid == psutil.Process(pid).uids().effective)
    return False


class Spool:
    """The main process's end."""

    def __init__(self) -> None:
        _sweep()
        self.path = tempfile.mkdtemp(
            prefix=f"leakwatch-spool-{os.getpid()}-", dir=_temporary_folder()
        )
        self._versions: dict[int, tuple[int, int]] = {}
        self._told: Clock | None = None
        self._folder: Path | None = None

    def tell(self, clock: Clock) -> None:
        """In place, so that a worker never finds the file empty."""
        if clock != self._told:
            with contextlib.suppress(OSError):
                descriptor = opener(f"{self.path}/clock", os.O_WRONLY | os.O_CREAT)
                with open(descriptor, "wb", buffering=0) as file:
                    file.write(_CLOCK.pack(*clock))
                self._told = clock

    def news(self, pid: int) -> Report | None:
        """A worker's report, if it has posted one since this was last asked."""
        path = f"{self.path}/{pid}.json"
        try:
            status = os.stat(path)
            if self._versions.get(pid) == (status.st_ino, status.st_mtime_ns):
                return None
            self._versions[pid] = status.st_ino, status.st_mtime_ns
            return Report.from_dict(json.loads(read_bytes(path)))
        except FileNotFoundError:
            return None

    def knock(self, pid: int) -> None:
        """Asks a child to start its watch. One that has no leakwatch in it never notices."""
        self.stop_knocking(pid)
        with contextlib.suppress(OSError):
            os.symlink(self.path, knock_path(pid))

    def set_apart(self, pid: int) -> None:
        """For as long as this spool lasts."""
        with contextlib.suppress(OSError):
            Path(_apart_path(pid)).unlink(missing_ok=True)
            os.symlink(self.path, _apart_path(pid))

    def stop_knocking(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(knock_path(pid))

    def name_folder(self, folder: Path) -> None:
        """For a worker that outlives the main process."""
        with contextlib.suppress(OSError):
            if folder != self._folder:
                write_bytes(f"{self.path}/folder", os.fsencode(folder))
                self._folder = folder

    def keep_only(self, pids: set[int]) -> None:
        with contextlib.suppress(OSError):
            for name in os.listdir(self.path):
                pid = name.partition(".")[0]
                if pid.isdigit() and int(pid) not in pids and not psutil.pid_exists(int(pid)):
                    self._versions.pop(int(pid), None)
                    os.unlink(f"{self.path}/{name}")

    def close(self) -> None:
        remove(self.path)


def remove(spool: str | Path) -> None:
    shutil.rmtree(spool, ignore_errors=True)
    knocks = Path(knock_path("*"))
    for knock in knocks.parent.glob(knocks.name):
        with contextlib.suppress(OSError):
            if _is_this_users(knock) and not knock.exists():  # its spool has gone
                knock.unlink()


def remove_abandoned(pid: int) -> None:
    """For a main process that was killed."""
    for spool in _spools(pid):
        remove(spool)


def _sweep() -> None:
    """A run that is killed whole cannot remove its spool. The pid alone is no proof that it has
    ended, since containers can share a temporary folder."""
    for spool in _spools("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            is_old = timestamp() - timestamp(spool.stat().st_mtime) > ABANDONED_SECONDS
            if is_old and not psutil.pid_exists(owner_of(spool)):
                remove(spool)


def claim_folder(spool: str) -> Path | None:
    """The run's folder, for the first worker that asks."""
    with contextlib.suppress(OSError):
        if _is_there(spool):
            os.rename(f"{spool}/folder", f"{spool}/claimed")
            return Path(os.fsdecode(read_bytes(f"{spool}/claimed")))
    return None


def read_clock(spool: str) -> Clock:
    with contextlib.suppress(FileNotFoundError, struct.error):
        if _is_there(spool):
            return Clock(*_CLOCK.unpack(read_bytes(f"{spool}/clock")))
    return Clock(is_open=False)  # the run is over


def post(spool: str, report: Report, suffix: str = "json") -> None:
    """A report that cannot be posted is dropped: the run is over, or the next one will do."""
    path = f"{spool}/{os.getpid()}.{suffix}"
    with contextlib.suppress(OSError):
        if _is_there(spool):
            write_bytes(f"{path}.new", report.to_json().encode())
            os.replace(f"{path}.new", path)
