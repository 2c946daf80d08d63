"""Another process, as /proc shows it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from leakwatch.attach.remote.errors import USE_RUN, CannotEnter

_YAMA = "/proc/sys/kernel/yama/ptrace_scope"
_SYS_PTRACE = 1 << 19  # in a mask of capabilities


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    path: str


class Process:
    """Its descriptors stay bound to this process, even if another is given the same pid."""

    def __init__(self, pid: int, for_writing: bool = False) -> None:
        self.pid = pid
        if not os.path.exists("/proc/self/mem"):
            raise CannotEnter("Attaching to a running process needs Linux, with /proc mounted.")
        if pid == os.getpid():
            raise CannotEnter(f"Process {pid} is this leakwatch itself.")
        if not os.path.exists(f"/proc/{pid}"):
            raise CannotEnter(f"There is no process {pid}.")
        with self.explaining_errors(), contextlib.ExitStack() as descriptors:
            self.folder = os.open(f"/proc/{pid}", os.O_RDONLY)
            descriptors.callback(os.close, self.folder)
            self._check_state()
            mode = os.O_RDWR if for_writing else os.O_RDONLY
            self._memory = os.open("mem", mode, dir_fd=self.folder)
            descriptors.callback(os.close, self._memory)
            self.close = descriptors.pop_all().close

    def _check_state(self) -> None:
        status = self.status()
        if (owner := int(status["Tgid"][0])) != self.pid:
            raise CannotEnter(f"{self.pid} is a thread of process {owner}. Attach to {owner}.")
        if status["State"][0] in "ZX":
            raise ProcessLookupError
        if self.is_stopped():
            raise CannotEnter(
                f"Process {self.pid} is stopped. Let it go on first, with `kill -CONT {self.pid}`."
            )

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise CannotEnter(
                f"leakwatch may not access the memory of process {self.pid}. {_how_to_get_access()}"
            ) from None
        except (ProcessLookupError, FileNotFoundError):
            raise CannotEnter(
                f"Process {self.pid} has ended, or now runs another program."
            ) from None
        except OSError as error:
            raise CannotEnter(f"Process {self.pid} could not be entered: {error}.") from None

    def _text(self, name: str) -> str:
        with open(os.open(name, os.O_RDONLY, dir_fd=self.folder), "rb") as file:
            return os.fsdecode(file.read())

    def status(self) -> dict[str, list[str]]:
        lines = (line.partition(":") for line in self._text("status").split("\n"))
        return {name: value.split() for name, _, value in lines}

    def is_stopped(self) -> bool:
        return self.status()["State"][0] in "Tt"

    def start_ticks(self) -> int:
        """When it started, which tells it from a later process with the same pid."""
        return int(self._text("stat").rpartition(")")[2].split()[19])

    def user_and_group(self) -> tuple[int, int]:
        status = self.status()
        return int(status["Uid"][1]), int(status["Gid"][1])

    def executable(self) -> str:
        return os.readlink("exe", dir_fd=self.folder)

    def mappings(self) -> list[Mapping]:
        """Those of files, in order of address."""
        rows = (line.split(maxsplit=5) for line in self._text("maps").split("\n") if " /" in line)
        return [
            Mapping(int(start, 16), int(end, 16), permissions, int(offset, 16), path)
            for span, permissions, offset, _, _, path in rows
            for start, end in [span.split("-")]
        ]

    def sees_same_file(self, path: str) -> bool:
        try:
            return os.path.samestat(os.stat(f"root{path}", dir_fd=self.folder), os.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def may_read(self, path: str) -> bool:
        user, group = self.user_and_group()
        if user == os.geteuid() or os.geteuid() != 0:  # only root can try it as another user
            return True
        groups = list(map(int, self.status()["Groups"]))
        command = ["/bin/sh", "-c", 'test -r "$0"', path]
        return subprocess.call(command, user=user, group=group, extra_groups=groups, env={}) == 0

    def read(self, address: int, size: int) -> bytes:
        """Raises OSError for an address that is not mapped."""
        data = os.pread(self._memory, size, address % 2**63)
        if not data:
            raise ProcessLookupError
        return data.ljust(size, b"\0")

    def unpack(self, form: str, address: int) -> tuple[int, ...]:
        return struct.unpack(form, self.read(address, struct.calcsize(form)))

    def pointer(self, address: int) -> int:
        return self.unpack("Q", address)[0]

    def integer(self, address: int) -> int:
        return self.unpack("i", address)[0]

    def write(self, address: int, data: bytes) -> None:
        if os.pwrite(self._memory, data, address) != len(data):
            raise ProcessLookupError

    @contextlib.contextmanager
    def sole_writer(self) -> Iterator[None]:
        """Keeps out any other leakwatch that is attaching to this process."""
        try:
            fcntl.flock(self._memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotEnter(f"Another leakwatch is attaching to process {self.pid}.") from None
        try:
            yield
        finally:
            fcntl.flock(self._memory, fcntl.LOCK_UN)


def _how_to_get_access() -> str:
    scope = 0
    with contextlib.suppress(OSError), open(_YAMA) as file:
        scope = int(file.read())
    with open("/proc/self/status", "rb") as status:
        capabilities = next(int(line.split()[1], 16) for line in status if b"CapBnd:" in line)
    if scope >= 3:
        return f"kernel.yama.ptrace_scope is 3, which forbids it even to root. {USE_RUN}"
    if not capabilities & _SYS_PTRACE:
        return (
            "This container lacks the SYS_PTRACE capability. Start it with `--cap-add SYS_PTRACE`."
        )
    if os.geteuid() == 0:
        return f"A security policy such as AppArmor or SELinux may forbid it. {USE_RUN}"
    reason = f"kernel.yama.ptrace_scope is {scope}, so this needs root. " if scope else ""
    return f'{reason}Try `sudo env "PATH=$PATH" leakwatch attach ...`.'
