"""The file that tells a process what to call, and in which it answers. starter.c is the other side.

A request counts only while it is locked, so it lapses if we are killed. The process removes its name
as it takes it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os

from leakwatch.attach.remote import bootstrap
from leakwatch.attach.remote.errors import CannotEnter
from leakwatch.attach.remote.process import Process

_FOLDERS = ("/dev/shm", "/tmp")


class Request:
    def __init__(self, process: Process, content: bytes) -> None:
        # Containers can share a folder, and have the same pids.
        namespace = os.stat("ns/pid", dir_fd=process.folder).st_ino
        own_pid = process.status().get("NSpid", [process.pid])[-1]
        self._name = f"leakwatch-call-{namespace}-{own_pid}"
        draft = f"{self._name}-{os.urandom(8).hex()}"
        with contextlib.ExitStack() as undo:
            self._folder = _open_folder(process)
            undo.callback(os.close, self._folder)
            if self._is_another_waiting():
                raise CannotEnter(f"Another leakwatch is attaching to process {process.pid}.")
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            self._file = os.open(draft, flags, 0o600, dir_fd=self._folder)
            undo.callback(os.close, self._file)
            undo.callback(self._remove, draft)
            undo.callback(self._remove, self._name)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            with open(self._file, "wb", closefd=False) as file:
                file.write(bytes(bootstrap.CONTENT) + content)
            if (owner := process.user_and_group())[0] != os.geteuid():
                os.fchown(self._file, *owner)
            os.rename(draft, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
            undo.callback(os.pwrite, self._file, b"\1", bootstrap.IS_WITHDRAWN)
            self.close = undo.pop_all().close

    def state(self) -> int:
        return os.pread(self._file, 1, bootstrap.STATE)[0]

    def reason(self) -> str:
        text = os.pread(self._file, bootstrap.CONTENT - bootstrap.REASON, bootstrap.REASON)
        return text.partition(b"\0")[0].decode(errors="replace")

    def _is_another_waiting(self) -> bool:
        try:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(self._name, flags, dir_fd=self._folder), "rb") as other:
                fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _remove(self, name: str) -> None:
        """Unless the name has since been given to another request."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.lstat(name, dir_fd=self._folder), os.fstat(self._file)):
                os.unlink(name, dir_fd=self._folder)


def _open_folder(process: Process) -> int:
    """As that process sees it, since a service may have a folder of its own there."""
    for folder in _FOLDERS:
        if os.access(f"root{folder}", os.W_OK, dir_fd=process.folder):
            return os.open(f"root{folder}", os.O_PATH | os.O_DIRECTORY, dir_fd=process.folder)
    raise CannotEnter(f"Process {process.pid} has no /dev/shm or /tmp that leakwatch can write to.")
