"""The limits on this machine's memory: its cgroups', Ray's and its own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from leakwatch.probes.procfs import HAS_PROC, read_small
from leakwatch.readings import KIB
from leakwatch.report import Limit

# The limit, the usage, and the lines of memory.stat for pages that the kernel can take back.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", rb"^(?:in)?active_file (\d+)"),
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        rb"^total_(?:in)?active_file (\d+)",
    ),
}


def read_limit(proc: Path = Path("/proc/self"), ray_share: float | None = None) -> Limit:
    """The limit with the least room left. Ray kills a worker at `ray_share` of that."""
    limits = [_machine()]
    for folder, version in _cgroups(proc):
        limit_file, usage_file, reclaimable = _FILES[version]
        try:
            limit = read_small(f"{folder}/{limit_file}").strip()
            if limit != b"max" and int(limit) < limits[0].bytes:
                cached = re.findall(reclaimable, read_small(f"{folder}/memory.stat"), re.MULTILINE)
                used = int(read_small(f"{folder}/{usage_file}")) - sum(map(int, cached))
                limits.append(Limit("cgroup", int(limit), used))
        except OSError:  # the root has no limit file, and a container sees only part of the tree
            continue
    least = min(limits, key=lambda each: each.bytes - each.used_bytes)
    return Limit("Ray", int(least.bytes * ray_share), least.used_bytes) if ray_share else least


def _machine() -> Limit:
    """psutil would read the same file through a descriptor that the program may be about to reuse."""
    found = HAS_PROC and re.match(
        rb"(?s)MemTotal: +(\d+).*MemAvailable: +(\d+)", read_small("/proc/meminfo")
    )
    total, available = (
        (int(each) * KIB for each in found.groups()) if found else psutil.virtual_memory()[:2]
    )
    return Limit("machine", total, total - available)


@cache
def _cgroups(proc: Path) -> list[tuple[Path, str]]:
    try:
        return list(_find_cgroups(proc))
    except OSError:
        return []


def _find_cgroups(proc: Path) -> Iterator[tuple[Path, str]]:
    """This process's memory cgroup and those above it, since a limit on any of them binds."""
    paths = {}
    for line in os.fsdecode((proc / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in os.fsdecode((proc / "mountinfo").read_bytes()).splitlines():
        mount, _, filesystem = line.partition(" - ")
        version, _, options = filesystem.split(" ", 2)
        if version in paths and (version == "cgroup2" or "memory" in options.split(",")):
            root, point = mount.split()[3:5]
            own = paths[version]
            inside = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from ((Path(point, part), version) for part in (inside, *inside.parents))
