"""A program's memory as the kernel counts it, with no help from leakwatch."""

import contextlib
import statistics
from itertools import combinations
from pathlib import Path

import psutil

# Over three minutes, each window is 20 s: longer than these programs' epochs and evaluations.
FLOOR_WINDOWS = 6


def tree(pid):
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def anonymous_bytes(pid):
    """Pages that forks share count once. psutil's USS would add libraries that no other run maps."""
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        wanted = (line for line in lines if line.startswith(("Pss_Anon:", "SwapPss:")))
        return 1024 * sum(int(line.split()[1]) for line in wanted)
    return 0


def floor_bytes_per_second(curve, seconds):
    """The median slope between the windows' lowest points, over the last two thirds of training."""
    start, width = seconds / 3, seconds * 2 / 3 / FLOOR_WINDOWS
    windows = (
        [(size, at) for at, size in curve if index <= (at - start) / width < index + 1]
        for index in range(FLOOR_WINDOWS)
    )
    floor = [min(window) for window in windows if window]
    slopes = [(b[0] - a[0]) / (b[1] - a[1]) for a, b in combinations(floor, 2)]
    return statistics.median(slopes) if slopes else None


def fastest_bytes_per_second(samples, began, seconds):
    """Of the one process that grows most, so that the others' ups and downs stay out of a leak's rate."""
    pids = {pid for _, sizes in samples for pid in sizes}
    curves = ([(at - began, sizes[pid]) for at, sizes in samples if pid in sizes] for pid in pids)
    return max((floor_bytes_per_second(curve, seconds) or 0 for curve in curves), default=None)
