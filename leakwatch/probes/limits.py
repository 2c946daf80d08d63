"""Reads the limits on memory: those of cgroups, the machine, `/dev/shm` and `ulimit`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from leakwatch.model.readings import KIB
from leakwatch.probes.procfs import HAS_PROC, read_small
from leakwatch.report import Limit
from leakwatch.support.files import opener, read_bytes

if sys.platform == "linux":
    import resource

SHARED_MEMORY = "/dev/shm"
# Past this limit the kernel slows the processes down to a crawl, but kills none.
_THROTTLE = "cgroup memory.high"
_INHERITED_LIMIT = re.compile(rb"(?m)^hierarchical_memory_limit (\d+)")
_KILL_COUNT = re.compile(rb"(?m)^oom_kill (\d+)")

# The process whose cgroup counts, if that is not this one.
watched_pid: int | None = None


class _Version(NamedTuple):
    """The names of the memory controller's files."""

    limits: dict[str, str]  # file names, by the limit's source
    usage: str
    kill_count: str
    # The lines of memory.stat for what the kernel reclaims before it kills. `file` and `cache` are
    # not used, since they include shared memory, which cannot be dropped.
    reclaimable: re.Pattern[bytes]


_V1 = _Version(
    {"cgroup": "memory.limit_in_bytes"},
    "memory.usage_in_bytes",
    "memory.oom_control",
    re.compile(rb"(?m)^total_(?:in)?active_file (\d+)"),
)
_V2 = _Version(
    {"cgroup": "memory.max", _THROTTLE: "memory.high"},
    "memory.current",
    "memory.events",
    re.compile(rb"(?m)^(?:(?:in)?active_file|slab_reclaimable) (\d+)"),
)


class _Cgroup(NamedTuple):
    folder: str
    version: _Version
    tells_hidden_limit: bool  # its parents are hidden, and memory.stat has their lowest limit


def read_limit(proc: Path = Path("/proc/self"), killer: tuple[str, float] | None = None) -> Limit:
    """The limit with the least room left. `killer` is the name of a supervisor such as Ray, and
    the share of a hard limit at which it kills a worker."""
    machine = _machine()
    limits = [machine]
    for cgroup in _cgroups(proc):
        try:
            limits.extend(_cgroup_limits(cgroup, below=machine.bytes))
        except (OSError, ValueError):  # it was removed, or a sandbox imitates only some files
            continue
    if killer:
        name, share = killer
        hard = min((each for each in limits if each.source != _THROTTLE), key=_room)
        limits = [each for each in limits if each.source == _THROTTLE]
        limits.append(Limit(name, int(hard.bytes * share), hard.used_bytes))
    return min(limits, key=_room)


@cache
def kill_count_file(proc: Path = Path("/proc/self")) -> str | None:
    """The innermost file that counts this cgroup's processes that were killed for lack of memory."""
    files = (f"{each.folder}/{each.version.kill_count}" for each in _cgroups(proc))
    return next((file for file in files if read_kill_count(file) is not None), None)


def read_kill_count(file: str | None) -> int | None:
    """Includes kills at the machine's limit. Returns None once the cgroup has been removed."""
    try:
        found = _KILL_COUNT.search(read_small(file)) if file else None
    except OSError:
        return None
    return int(found[1]) if found else None


def read_shared_memory_limit() -> Limit | None:
    """None where there is no `/dev/shm`, or it is mounted with `size=0`, which means no limit."""
    if sys.platform == "win32":
        return None
    try:
        found = os.statvfs(SHARED_MEMORY)
    except OSError:
        return None
    size, free = found.f_blocks * found.f_frsize, found.f_bfree * found.f_frsize
    return Limit(SHARED_MEMORY, size, size - free) if size else None


def exhausted_mappings() -> Limit | None:
    """This process's count of mappings and its limit, if it has reached that. Slow."""
    try:
        most = int(read_small("/proc/sys/vm/max_map_count"))
        with open("/proc/self/maps", "rb", opener=opener) as file:
            count = sum(1 for _ in file)
    except (OSError, ValueError):
        return None
    # A few may have been freed since the failure.
    return Limit("vm.max_map_count", most, count) if count > 0.99 * most else None


def address_space_limits() -> dict[str, int]:
    """This process's soft limits. Linux applies `ulimit -v` to VmSize, and `ulimit -d` to VmData."""
    if sys.platform != "linux":
        return {}
    kinds = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}
    soft = {source: resource.getrlimit(kind)[0] for source, kind in kinds.items()}
    # No limit reads as -1. The kernel does not enforce a soft limit of 0 on data.
    return {source: limit for source, limit in soft.items() if limit > 0}


def _room(limit: Limit) -> int:
    return limit.bytes - limit.used_bytes


def _machine() -> Limit:
    """Avoids psutil on Linux, since it would use a low descriptor that the program may be about to
    reuse."""
    found = HAS_PROC and re.match(
        rb"(?s)MemTotal: +(\d+).*MemAvailable: +(\d+)", read_small("/proc/meminfo")
    )
    total, available = (
        (int(each) * KIB for each in found.groups()) if found else psutil.virtual_memory()[:2]
    )
    return Limit("machine", total, total - available)


def _cgroup_limits(cgroup: _Cgroup, below: int) -> list[Limit]:
    """Limits are read each time, since a running container can be resized."""
    folder, version = cgroup.folder, cgroup.version
    sizes = [(source, _read_size(f"{folder}/{name}")) for source, name in version.limits.items()]
    binding = [(source, size) for source, size in sizes if size is not None and size < below]
    if not binding and not cgroup.tells_hidden_limit:
        return []
    stat = read_small(f"{folder}/memory.stat")  # the one file that is costly to read
    inherited = cgroup.tells_hidden_limit and _INHERITED_LIMIT.search(stat)
    if inherited and int(inherited[1]) < below:
        binding.append(("cgroup", int(inherited[1])))
    reclaimable = sum(map(int, version.reclaimable.findall(stat)))
    # The kernel updates both figures in batches, so their difference can be below zero.
    used = max(int(read_small(f"{folder}/{version.usage}")) - reclaimable, 0)
    return [Limit(source, size, used) for source, size in binding]


def _read_size(file: str) -> int | None:
    try:
        text = read_small(file).strip()
    except OSError:  # v2 has no such file at its root, nor where the controller is off
        return None
    return int(text) if text.isdigit() else None  # v2 writes "max"


@cache
def _cgroups(proc: Path) -> tuple[_Cgroup, ...]:
    try:
        return tuple(_find_cgroups(proc))
    except (OSError, ValueError):
        return ()


def _find_cgroups(proc: Path) -> Iterator[_Cgroup]:
    """This process's memory cgroup and then its ancestors, since a limit on any of them applies."""
    paths = {}
    for line in _lines(Path(f"/proc/{watched_pid}/cgroup") if watched_pid else proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    # Where both versions are mounted, only one has the memory controller.
    filesystem, version = ("cgroup", _V1) if "cgroup" in paths else ("cgroup2", _V2)
    if filesystem not in paths:
        return
    views = [
        (point, inside)
        for point, root in _mounts(proc, filesystem).items()
        if (inside := _path_in_mount(paths[filesystem], root)) is not None
    ]
    if not views:
        return
    point, inside = max(views, key=lambda view: len(view[1].parts))  # shows the most ancestors
    # Only the true root of a v1 tree has a release agent.
    hides_parents = version is _V1 and not os.path.exists(f"{point}/release_agent")
    for part in (inside, *inside.parents):
        yield _Cgroup(str(Path(point, part)), version, hides_parents and not part.parts)


def _mounts(proc: Path, filesystem: str) -> dict[str, PurePosixPath]:
    """The cgroup that is at each mount point. A later mount covers an earlier one."""
    roots = {}
    for line in _lines(proc / "mountinfo"):
        mount, _, details = line.partition(" - ")
        kind, options = details.partition(" ")[0], details.rpartition(" ")[2].split(",")
        if kind == filesystem and (kind == "cgroup2" or "memory" in options):
            root, point = map(_unescaped, mount.split(" ")[3:5])
            roots[point] = PurePosixPath(root)
    return roots


def _path_in_mount(own: PurePosixPath, root: PurePosixPath) -> PurePosixPath | None:
    """Our cgroup's path within a mount. Both arguments are relative to the cgroup namespace's root."""
    if own.is_relative_to(root):
        inside = own.relative_to(root)
        return None if ".." in inside.parts else inside
    # The mount is an ancestor of the namespace's root, or a sandbox has hidden our path.
    is_ours = set(root.parts[1:]) == {".."} or own == PurePosixPath("/")
    return PurePosixPath() if is_ours else None


def _lines(file: Path) -> list[str]:
    return [os.fsdecode(line) for line in read_bytes(file).split(b"\n") if line]


def _unescaped(field: str) -> str:
    """mountinfo writes a space, a tab, a newline and a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
