"""The transport between the processes of one host: a private temporary folder, the spool.

The collector keeps its instructions there, and each worker its latest snapshot. The folder is named
for the collector's identity, since hosts and containers with equal pids may share a temporary folder.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import struct
import tempfile
from functools import cache
from pathlib import Path

import psutil

from leakwatch.probes import liveness, procfs
from leakwatch.report import Report
from leakwatch.support.clock import timestamp
from leakwatch.support.files import opener, read_bytes, remove_folder, touch, write_bytes
from leakwatch.transports.link import QUIET_SECONDS, STOP, Instructions
from leakwatch.transports.routes import invitation_path

# What a killed run has left is kept this long, for its post-mortem.
ABANDONED_SECONDS = 3600
_INSTRUCTIONS = struct.Struct("qqi??qqqqq")
_PREFIX = "leakwatch-spool-"
REFUSAL = "failure"  # the suffix of a process's last failure on a GPU, which outlives the process

_first_users: dict[str, int] = {}  # who owned each spool when this process first saw it


@cache
def temporary_folder() -> str:
    """`gettempdir` would keep its answer for the program too, which may yet set TMPDIR."""
    return tempfile.tempdir or tempfile._get_default_tempdir()  # type: ignore[attr-defined]


def is_this_users(path: str | Path) -> bool:
    """Does not follow links, since anyone may make one in /tmp or /dev/shm."""
    with contextlib.suppress(OSError):
        return not hasattr(os, "geteuid") or os.lstat(path).st_uid == os.geteuid()
    return False


def _spools() -> dict[str, str]:
    """This user's spools, by their collectors' identities."""
    found = filter(is_this_users, Path(temporary_folder()).glob(f"{_PREFIX}*"))
    return {owner_of(path): str(path) for path in found}


def _is_there(spool: str) -> bool:
    """Once a run has removed its spool, another user may put something else under that name."""
    with contextlib.suppress(OSError):
        status = os.lstat(spool)
        # Compared with the first owner, since on NFS even our own files may not have our id.
        first_user = _first_users.setdefault(spool, status.st_uid)
        return stat.S_ISDIR(status.st_mode) and status.st_uid == first_user
    return False


def owner_of(spool: str | Path) -> str:
    """The identity of its collector."""
    return Path(spool).name.removeprefix(_PREFIX).partition("-")[0]


def nearest_spool(pid: int) -> str | None:
    """The spool of this process or, if it hosts no run, of its nearest ancestor that does."""
    spools, owners = _spools(), map(liveness.identity_of, (pid, *procfs.ancestors(pid)))
    return next((spools[owner] for owner in owners if owner in spools), None)


def find_ancestors_spool() -> str | None:
    return nearest_spool(os.getppid())


def _independence_path(pid: int) -> str:
    return invitation_path(f"{pid}-independent")


def is_independent(pid: int) -> bool:
    """Whether it reports for itself and its descendants, so that its ancestors leave them alone."""
    return _is_made_by(pid, _independence_path(pid))


def declare_independent(while_exists: str | Path) -> None:
    """Makes `is_independent` true of this process."""
    _link(_independence_path(os.getpid()), while_exists)


def _link(path: str, target: str | Path) -> None:
    with contextlib.suppress(OSError):
        Path(path).unlink(missing_ok=True)
        os.symlink(target, path)


def _is_made_by(pid: int, link: str) -> bool:
    """Only a process's own user may say anything in its name."""
    if os.path.exists(link):
        with contextlib.suppress(OSError, psutil.Error):
            return bool(os.lstat(link).st_uid == psutil.Process(pid).uids().effective)
    return False


def _publication_path(pid: int) -> str:
    return invitation_path(f"{pid}-run")


def published_spool(pid: int) -> str | None:
    """That of the watch that this process hosts, if this user may look into it."""
    with contextlib.suppress(OSError):
        if _is_made_by(pid, link := _publication_path(pid)):
            spool = os.readlink(link)
            return spool if owner_of(spool) == liveness.identity_of(pid) else None
    return None


def published_folder(pid: int) -> Path | None:
    """The folder of the whole job that this process hosts a watch of."""
    with contextlib.suppress(OSError):
        if spool := published_spool(pid):
            return Path(os.readlink(f"{spool}/home"))
    return None


class Spool:
    """The collector's end."""

    def __init__(self) -> None:
        _remove_old_spools()
        prefix = f"{_PREFIX}{liveness.own_identity()}-"
        self.path = tempfile.mkdtemp(prefix=prefix, dir=temporary_folder())
        self._versions: dict[int, tuple[int, int]] = {}
        self._told: Instructions | None = None

    def tell(self, instructions: Instructions) -> None:
        """Overwrites the file in place, so that a worker never finds it empty."""
        if instructions != self._told:
            with contextlib.suppress(OSError):
                descriptor = opener(f"{self.path}/instructions", os.O_WRONLY | os.O_CREAT)
                with open(descriptor, "wb", buffering=0) as file:
                    file.write(_INSTRUCTIONS.pack(*instructions))
                self._told = instructions

    def keep_alive(self) -> None:
        """Touches the spool, so that a run on another host does not take it for abandoned."""
        with contextlib.suppress(OSError):
            touch(self.path)

    def news(self, pid: int) -> Report | None:
        """A worker's snapshot, if it has sent one since this was last asked."""
        path = f"{self.path}/{pid}.json"
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            if self._versions.get(pid) != (status.st_ino, status.st_mtime_ns):
                self._versions[pid] = status.st_ino, status.st_mtime_ns
                return Report.from_dict(json.loads(read_bytes(path)))
        return None

    def invite(self, pid: int) -> None:
        """Asks a child to start its watch. One that has no leakwatch in it never notices."""
        _link(invitation_path(pid), self.path)

    def withdraw_invitation(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(invitation_path(pid))

    def declare_independent(self) -> None:
        declare_independent(self.path)

    def publish_folder(self, folder: Path) -> None:
        """Lets `published_folder` find the run from this process's pid, whatever its TMPDIR."""
        _link(f"{self.path}/home", folder)
        _link(_publication_path(os.getpid()), self.path)

    def keep_only(self, pids: set[int]) -> None:
        with contextlib.suppress(OSError):
            for name in os.listdir(self.path):
                pid, _, suffix = name.partition(".")
                if REFUSAL in suffix:
                    continue
                if pid.isdigit() and int(pid) not in pids and not psutil.pid_exists(int(pid)):
                    self._versions.pop(int(pid), None)
                    os.unlink(f"{self.path}/{name}")


class SpoolLink:
    """A worker's end."""

    quiet_seconds = QUIET_SECONDS

    def __init__(self, spool: str) -> None:
        self._spool, self._last = spool, Instructions()

    def instructions(self) -> Instructions:
        if not _is_there(self._spool) or liveness.exists(owner_of(self._spool)) is False:
            return STOP
        try:
            stored = read_bytes(f"{self._spool}/instructions")
            self._last = Instructions(*_INSTRUCTIONS.unpack(stored))
        except (FileNotFoundError, struct.error):
            return STOP
        except OSError:  # out of descriptors, which may be the very leak
            pass
        return self._last

    def send(self, snapshot: Report) -> None:
        save(self._spool, "json", snapshot.to_json().encode())


def save(spool: str, suffix: str, data: bytes) -> None:
    """Replaces this process's file with that suffix."""
    path = f"{spool}/{os.getpid()}.{suffix}"
    with contextlib.suppress(OSError):
        if _is_there(spool):
            write_bytes(f"{path}.new", data)
            os.replace(f"{path}.new", path)


def note_folder(spool: str, folder: Path) -> None:
    """Leaves the path of the run's folder, for a worker that outlives the main process."""
    with contextlib.suppress(OSError):
        write_bytes(f"{spool}/folder", os.fsencode(folder))


def claim_folder(spool: str) -> Path | None:
    """The run's folder, for the first worker that asks."""
    with contextlib.suppress(OSError):
        if _is_there(spool):
            os.rename(f"{spool}/folder", f"{spool}/claimed")
            return Path(os.fsdecode(read_bytes(f"{spool}/claimed")))
    return None


def remove(spool: str) -> None:
    remove_folder(Path(spool))
    links = Path(invitation_path("*"))
    for link in links.parent.glob(links.name):
        with contextlib.suppress(OSError):
            if is_this_users(link) and not link.exists():  # its spool has gone
                link.unlink()


def remove_spool_of(owner: str | None) -> None:
    """For a main process that was killed."""
    if spool := _spools().get(owner or ""):
        remove(spool)


def _remove_old_spools() -> None:
    """A run that is killed whole cannot remove its own."""
    for owner, spool in _spools().items():
        with contextlib.suppress(OSError):
            age = timestamp() - timestamp(os.stat(spool).st_mtime)
            if age > ABANDONED_SECONDS and not liveness.exists(owner):
                remove(spool)
