"""One identity for a process, and one rule for whether it lives.

A pid means little alone: pids are reused, and each host and container has its own. So an identity
also has the process's start time, and names the place in which its pid is valid.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import zlib
from functools import cache
from pathlib import Path

import psutil

from leakwatch.probes import procfs
from leakwatch.report import State
from leakwatch.support.clock import timestamp
from leakwatch.support.files import opener, write_bytes

if sys.platform == "linux":
    import fcntl

# A watch reports every few seconds, but cannot while one call of the program's keeps the GIL.
SILENT_SECONDS = 60.0


def identity_of(pid: int) -> str | None:
    """None once it has ended."""
    started = procfs.read_start(pid)
    return None if started is None else f"{_pid_space(os.getpid())}.{pid}.{started}"


def own_identity() -> str:
    return _own_identity(os.getpid())


def local_pid(identity: str | None) -> int | None:
    """None for a process of another host or container."""
    space, _, rest = (identity or "").partition(".")
    return int(rest.partition(".")[0]) if space == _pid_space(os.getpid()) else None


def is_of_this_container(identity: str | None) -> bool:
    """A restarted container may reuse its namespace's number, so the process must also be younger
    than this container's first process."""
    started = int(identity.rpartition(".")[2]) if identity and local_pid(identity) else -1
    return (procfs.read_start(1) or 0) <= started


def exists(identity: str | None, locked_folder: Path | None = None) -> bool | None:
    """What the kernel says, or None if it cannot be asked.

    A process in another container cannot be seen, but its lock on `locked_folder` can.
    """
    if (pid := local_pid(identity)) is None:
        with contextlib.suppress(OSError):
            if locked_folder and _lock_note(locked_folder).exists():
                return _is_locked(locked_folder)
        return None
    if now := identity_of(pid):
        return now == identity
    # In this order, since its parent may reap it between the two.
    is_hidden = procfs.read_exit_status(pid) is None and psutil.pid_exists(pid)
    return None if is_hidden and procfs.HAS_PROC else False


def state_of(is_there: bool | None, heard_at: float) -> State:
    """The one rule. `is_there` is None if nobody can tell, and a silent process then counts as killed."""
    is_silent = timestamp() - heard_at > SILENT_SECONDS
    if is_there is False or (is_there is None and is_silent):
        return "killed"
    return "silent" if is_silent else "running"


def note_lock(folder: Path) -> None:
    """The recorder's thread locks this folder, and the kernel unlocks it when the process dies.
    Only a reader on the same kernel sees that lock, and this note tells it that it would."""
    if not _lock_note(folder).exists() and _is_locked(folder):
        write_bytes(_lock_note(folder), b"")


def _lock_note(folder: Path) -> Path:
    return folder / f"{_boot_id()}-{folder.stat().st_dev}.locked"


def _is_locked(folder: Path) -> bool:
    if sys.platform != "linux":
        return False
    descriptor = opener(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Closing would not unlock it, if a child that was just forked has the descriptor too.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


@cache
def _own_identity(pid: int) -> str:
    return identity_of(pid) or f"unknown.{pid}.0"


@cache
def _boot_id() -> str:
    with contextlib.suppress(OSError):
        return procfs.read_small("/proc/sys/kernel/random/boot_id").decode().strip()
    return ""


@cache
def _pid_space(own_pid: int) -> str:
    """Cached for each pid, since a forked child may be in a new namespace."""
    names = [_boot_id(), socket.gethostname()]  # machines cloned from one image share a boot id
    for kind in ("pid", "time"):  # a time namespace shifts the start times that a process reads
        with contextlib.suppress(OSError):
            names.append(os.readlink(f"/proc/self/ns/{kind}"))
    return f"{zlib.crc32(os.fsencode(' '.join(names))):08x}"
