"""A run's history as series of points to draw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from leakwatch.outputs.history import Record

Point = tuple[float, float]  # seconds since the start, and bytes

_KINDS = {
    "anonymous_bytes": "anonymous (resident)",
    "heap_bytes": "heap in use",
    "allocator_free_bytes": "freed, kept by the allocator",
    "file_bytes": "mapped files and libraries",
    "shared_bytes": "shared memory",
    "gpu_allocated_bytes": "GPU",
}


@dataclass(frozen=True)
class Series:
    total: list[Point] = field(default_factory=list)
    by_process: dict[str, list[Point]] = field(default_factory=lambda: defaultdict(list))
    rss_by_process: dict[str, list[Point]] = field(default_factory=lambda: defaultdict(list))
    by_device: dict[str, list[Point]] = field(default_factory=lambda: defaultdict(list))
    by_kind: dict[str, list[Point]] = field(default_factory=lambda: defaultdict(list))


def read_series(history: Iterable[Record], focus: str) -> Series:
    """`focus` names the process whose memory is split by kind."""
    series = Series()
    for record in history:
        total = 0
        for place, (name, row) in enumerate(record.processes.items()):
            if row["rss_bytes"] is None and row["gpu_allocated_bytes"] is not None:
                series.by_device[name].append((record.seconds, row["gpu_allocated_bytes"]))
                continue
            # All of the main process, which comes first, and what is each other's alone.
            rss = row["rss_bytes"] or 0
            amount = (row["private_bytes"] or row["anonymous_bytes"] or 0) if place else rss
            total += amount
            series.by_process[name].append((record.seconds, amount))
            series.rss_by_process[name].append((record.seconds, rss))
        series.total.append((record.seconds, total))
        for column, value in record.processes.get(focus, {}).items():
            if column in _KINDS and value:
                series.by_kind[_KINDS[column]].append((record.seconds, value))
    return series
