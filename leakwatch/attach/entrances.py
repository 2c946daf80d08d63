"""Enters a running process and each of its Python descendants, as they come."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from pathlib import Path

import psutil

from leakwatch import startup
from leakwatch.attach.orders import Orders
from leakwatch.attach.remote.call import Call
from leakwatch.attach.remote.errors import CannotEnter, NotPython
from leakwatch.attach.remote.interpreter import find_interpreter
from leakwatch.model.codec import to_plain
from leakwatch.probes import exits, liveness, procfs
from leakwatch.run.outside_usage import LEAST_BYTES
from leakwatch.support.clock import monotonic
from leakwatch.transports.routes import invitation_path
from leakwatch.transports.spool import published_spool

GUEST = "leakwatch.attach.guest:serve"
# A new child is left alone for this long, since many only start another program, or soon end.
NEW_CHILD_SECONDS = 1.0
# A call that has not run after this long is said to be blocked.
BLOCKED_SECONDS = 2.5
BLOCKED = (
    "Its main thread is blocked, as in `join`, a long `sleep` or native call, or a notebook that waits "
    "for a cell. The watch gets in as soon as that thread runs any Python."
)


class Entrance:
    """One process. It is `waiting` until its main thread runs the call."""

    def __init__(self, pid: int, enter_at: float) -> None:
        self.pid, self.identity, self.enter_at = pid, liveness.identity_of(pid), enter_at
        self.is_tried = self.is_python = self.is_program = self.is_entered = False
        self.refusal: CannotEnter | None = None
        self._call: Call | None = None
        self._called_at = 0.0

    @property
    def is_waiting(self) -> bool:
        return self._call is not None

    @property
    def is_called(self) -> bool:
        return self.is_entered or self.is_waiting

    @property
    def is_blocked(self) -> bool:
        return self.is_waiting and monotonic() - self._called_at > BLOCKED_SECONDS

    @property
    def has_other_watch(self) -> bool:
        """Its own, or that of an earlier command, which may yet end."""
        return not self.is_called and published_spool(self.pid) is not None

    def enter(self, orders: Orders, is_under_a_program: bool) -> None:
        self.is_tried = True
        try:
            interpreter = find_interpreter(self.pid)
            self.is_python = True
            if startup.is_launcher(_arguments(self.pid)):
                return
            self.is_program = not is_under_a_program
            if self.is_program:
                exits.follow(self.pid)
                _let_write(self.pid, Path(orders.folder))
            text = json.dumps(to_plain(orders._replace(is_program=self.is_program)))
            self._call, self._called_at = Call(interpreter, GUEST, text), monotonic()
        except CannotEnter as error:
            self.refusal = error

    def follow(self) -> None:
        try:
            self.is_entered |= self._call is not None and self._call.has_started()
        except CannotEnter as error:
            self.refusal = error
        if self.is_entered or self.refusal:
            self.close()

    def close(self) -> None:
        if call := self._call:
            self._call = None
            call.close()


class Entrances:
    def __init__(self, root: int, orders: Orders) -> None:
        self._root, self._orders = root, orders
        self.by_pid: dict[int, Entrance] = {}  # parents first
        self._is_first_search = True
        os.symlink(orders.spool, orders.lease)

    def search(self) -> None:
        """Looks for new descendants, and enters those that are due."""
        pids, now = [], monotonic()
        with contextlib.suppress(psutil.Error):
            pids = [self._root, *(it.pid for it in psutil.Process(self._root).children(True))]
        for each in list(self.by_pid.values()):
            if liveness.exists(each.identity) is not True:
                self.by_pid.pop(each.pid).close()
        for pid in pids:
            if pid not in self.by_pid and pid != os.getpid():
                delay = 0 if self._is_first_search else NEW_CHILD_SECONDS
                self.by_pid[pid] = Entrance(pid, now + delay)
        is_first, self._is_first_search = self._is_first_search, False
        for each in self.by_pid.values():
            # It may have run Python in its own place since, or that may have finished starting.
            may_be_python_now = isinstance(each.refusal, NotPython) and _runs_python(each.pid)
            if each.enter_at <= now and (not each.is_tried or may_be_python_now):
                above = list(filter(None, map(self.by_pid.get, procfs.ancestors(each.pid))))
                if any(it.has_other_watch for it in (each, *above)):
                    continue
                is_worker = any(it.is_program and not it.refusal for it in above)
                if is_worker and not _is_worth_entering(each.pid, is_first):
                    continue
                name = startup.program_name(_arguments(each.pid))
                orders = self._orders._replace(name=None if each.pid == self._root else name)
                each.refusal = None
                each.enter(orders, is_worker)

    def follow(self) -> None:
        for each in self.by_pid.values():
            each.follow()

    def close(self) -> None:
        """Has each watch take itself out. A call that has yet to run will do nothing."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._orders.lease)
        self.follow()
        for each in self.by_pid.values():
            each.close()

    @property
    def still_watched(self) -> list[int]:
        return [it.pid for it in self.by_pid.values() if it.is_entered and _has_our_threads(it.pid)]


def _is_worth_entering(worker: int, is_first_search: bool) -> bool:
    """As under `leakwatch run`, the watch above it invites it. One that is large enough for the first
    account need not wait for that. Entering them all would multiply a leak of small workers."""
    if os.path.islink(invitation_path(worker)):
        return True
    rollup = procfs.read_rollup(worker) if is_first_search else None
    return rollup is not None and rollup.private_bytes >= LEAST_BYTES


def _arguments(pid: int) -> list[str]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).cmdline()[1:]
    return []


def _runs_python(pid: int) -> bool:
    with contextlib.suppress(OSError):
        name = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        return name.startswith("python")
    return False


def _has_our_threads(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for file in Path(f"/proc/{pid}/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                if file.read_bytes() == b"leakwatch\n":
                    return True
    return False


def _let_write(pid: int, folder: Path) -> None:
    """A program writes its own reports. So under `sudo`, its user is given the run's folder, if
    that has nothing in it but this run's files."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        user, group = process.uids().effective, process.gids().effective
        if user in (0, os.geteuid()):
            return
        names = os.listdir(folder) if folder.is_dir() else ["nothing"]
        if all("leakwatch" in it or it.startswith(_OUR_FILES) for it in names):
            with contextlib.suppress(OSError):
                os.chown(folder, user, group, follow_symlinks=False)
        if not _may_write(user, group, folder):
            raise CannotEnter(
                f"The user of process {pid} may not write to {folder}. Give --log-dir a folder "
                "that it may write to."
            )


_OUR_FILES = ("report.json", "history.jsonl", ".gitignore", ".report.", "rank-", "program-")


def _may_write(user: int, group: int, folder: Path) -> bool:
    def allows(path: Path, bits: int) -> bool:
        status = path.stat()
        shift = 6 if status.st_uid == user else 3 if status.st_gid == group else 0
        return status.st_mode >> shift & bits == bits

    with contextlib.suppress(OSError):
        is_reachable = all(allows(each, stat.S_IXOTH) for each in folder.resolve().parents)
        return is_reachable and allows(folder, stat.S_IWOTH | stat.S_IXOTH)
    return False
