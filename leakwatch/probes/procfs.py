"""A process's memory as the kernel sees it, for this process or another."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

import psutil

from leakwatch.libraries import LIBRARIES
from leakwatch.model.readings import KIB, PreallocatedBuffer
from leakwatch.support.files import opener, read_bytes
from leakwatch.support.masking import masked

HAS_PROC = sys.platform == "linux"
_STATUS = re.compile(
    rb"\n(Vm(?:RSS|HWM|Peak|Size|Data|Swap)|Rss(?:Anon|File|Shmem)|Threads):\s+(\d+)"
)
_ROLLUP = re.compile(rb"\n(Pss|Private_Dirty|Private_Clean|Anonymous):\s+(\d+)")
_MAPPING = re.compile(
    rb" ([r-][w-][x-][ps]) \w+ \S+ \d+ +(/.*)\nSize: +(\d+).*\n(?:.*\n)*?Rss: +(\d+)"
)
SHARED_MEMORY_PATHS = ("/dev/shm/", "/dev/zero", "/memfd:", "/SYSV")
_STORES = [name for library in LIBRARIES for name in library.store_mappings]
_LIBRARY = re.compile(r"\.so(\.|$| )")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
# The process has ended, or is hidden from us. Other errors, such as a lack of descriptors, may pass.
_GONE = (FileNotFoundError, ProcessLookupError, PermissionError, psutil.Error)


class Status(NamedTuple):
    rss_bytes: int
    anonymous_bytes: int
    threads: int
    file_bytes: int | None = None
    shared_bytes: int | None = None
    data_bytes: int | None = None  # private writable address space, resident or not
    address_space_bytes: int | None = None
    high_water_bytes: int | None = None  # of RSS
    highest_address_space_bytes: int | None = None


class Rollup(NamedTuple):
    private_bytes: int
    proportional_bytes: int
    inherited_bytes: int  # anonymous pages still shared with a process that it forked from or to


def read_small(path: str) -> bytes:
    """A file of /proc or /sys in one call, at a third of the cost of `open`."""
    descriptor = opener(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 16 * KIB)
    finally:
        os.close(descriptor)


def read_status(pid: int) -> Status | None:
    """None once the process has ended."""
    try:
        if not HAS_PROC:
            process = psutil.Process(pid)
            rss = process.memory_info().rss
            return Status(rss, rss, process.num_threads())
        fields = {k: int(v) for k, v in _STATUS.findall(read_small(f"/proc/{pid}/status"))}
    except _GONE:
        return None
    if b"VmRSS" not in fields:  # a zombie
        return None
    anonymous = fields.get(b"RssAnon", fields[b"VmRSS"]) + fields.get(b"VmSwap", 0)
    return Status(
        rss_bytes=fields[b"VmRSS"] * KIB,
        anonymous_bytes=anonymous * KIB,
        threads=fields[b"Threads"],
        file_bytes=fields.get(b"RssFile", 0) * KIB,
        shared_bytes=fields.get(b"RssShmem", 0) * KIB,
        data_bytes=fields.get(b"VmData", 0) * KIB,
        address_space_bytes=fields.get(b"VmSize", 0) * KIB,
        high_water_bytes=fields.get(b"VmHWM", 0) * KIB,
        highest_address_space_bytes=fields.get(b"VmPeak", 0) * KIB,
    )


def count_descriptors(pid: int) -> int | None:
    try:
        # Since Linux 6.2 the folder's size is the count.
        return os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return None


def read_rollup(pid: int) -> Rollup | None:
    """Slow: the kernel visits every page."""
    try:
        text = read_small(f"/proc/{pid}/smaps_rollup")
    except OSError:
        return None
    fields = {key: int(value) * KIB for key, value in _ROLLUP.findall(text)}
    if not fields:
        return None
    private = fields[b"Private_Dirty"] + fields[b"Private_Clean"]
    return Rollup(private, fields[b"Pss"], max(fields[b"Anonymous"] - fields[b"Private_Dirty"], 0))


def _stat(pid: int | str) -> list[bytes]:
    """The fields after the process's name, which may have any character in it."""
    return read_small(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def read_parent(pid: int) -> int:
    """0 once the process has ended."""
    try:
        return int(_stat(pid)[1]) if HAS_PROC else psutil.Process(pid).ppid()
    except (*_GONE, IndexError):
        return 0


def ancestors(pid: int) -> list[int]:
    """The nearest first. They end at one that is hidden from us, as `hidepid` hides other users'."""
    found: list[int] = []
    while (pid := read_parent(pid)) and pid not in found:
        found.append(pid)
    return found


def read_start(pid: int) -> int | None:
    """When it started, in a unit of the system's. None once it has ended."""
    try:
        if HAS_PROC:
            fields = _stat(pid)
            return None if fields[0] == b"Z" else int(fields[19])
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else int(process.create_time())
    except (OSError, IndexError, psutil.Error):
        return None


def is_forked(pid: int) -> bool:
    """Whether it has run no other program since, and so may share its parent's pages."""
    try:
        return bool(int(_stat(pid)[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError):
        return False


def read_exit_status(pid: int) -> int | None:
    """Of a process that has ended and has not been waited for yet. Negative for a signal."""
    try:
        fields = _stat(pid)
        return os.waitstatus_to_exitcode(int(fields[49])) if fields[0] == b"Z" else None
    except (OSError, IndexError, ValueError):
        return None


def count_faults(pid: int | str) -> int | None:
    """Minor page faults. Each page that a forked child copies is one."""
    try:
        return int(_stat(pid)[7])
    except (OSError, IndexError):
        return None


def mapped_reserves(pid: int, shared: bool) -> tuple[PreallocatedBuffer, ...]:
    """The mapped data files or, with `shared`, the segments of shared memory. Slow."""
    try:
        text = read_bytes(f"/proc/{pid}/smaps")
    except OSError:
        return ()
    sizes: dict[str, tuple[int, int]] = {}
    programs = set()
    for match in _MAPPING.finditer(text):
        path = os.fsdecode(match[2])
        if b"x" in match[1] or _LIBRARY.search(path):
            programs.add(path)
        size, resident = sizes.get(path, (0, 0))
        sizes[path] = size + int(match[3]) * KIB, resident + int(match[4]) * KIB
    return tuple(
        PreallocatedBuffer(
            masked(path), "shared memory" if shared else "mapped file", size, resident
        )
        for path, (size, resident) in sizes.items()
        # Ray's object store is shown once for its node.
        if path.startswith(SHARED_MEMORY_PATHS) == shared
        and path not in programs
        and not any(name in path for name in _STORES)
        and resident
    )


def count_thread_faults() -> int:
    """The calling thread's share of `count_faults`."""
    return count_faults("thread-self") or 0


def count_read_bytes(pid: int) -> int:
    """All that a process has read, from files and pipes alike; 0 where that is not known."""
    try:
        return int(read_small(f"/proc/{pid}/io").split()[1])
    except (OSError, IndexError):
        return 0
