"""Which limit the page measures a run against."""

from __future__ import annotations

from typing import NamedTuple

from leakwatch.report import Limit, OutOfMemory, Report
from leakwatch.support import units

# Drawn to scale, a limit this many times the memory in use would flatten the picture.
FAR_RATIO = 3

_SOURCES = {"ulimit -v": "address space", "ulimit -d": "address space", "/dev/shm": "shared memory"}
_RESOURCES = {
    "gpu": "GPU memory",
    "shared_memory": "shared memory",
    "descriptors": "descriptors",
    "mappings": "mappings",
}


class LimitLine(NamedTuple):
    bytes: int
    label: str


def limit_line(amount: int | None, source: str | None) -> LimitLine | None:
    """None if the limit is unknown, or the report is damaged."""
    if not amount or amount < 0:
        return None
    return LimitLine(amount, f"limit: {units.size(amount)}" + (f" ({source})" if source else ""))


def resident_limit(report: Report) -> Limit | None:
    """The limit on resident memory, with what was in use under it at the last reading."""
    limits = [node.limit for node in report.nodes[:1] if node.limit]
    if (forecast := report.forecast) and forecast.resource == "memory":
        limits.insert(0, Limit(forecast.limit_source, forecast.limit, forecast.used))
    return next((it for it in limits if it.bytes > 0 and it.source not in _SOURCES), None)


def other_resource(death: OutOfMemory) -> str | None:
    """What ran out, if it was not resident memory."""
    return _RESOURCES.get(death.resource) or _SOURCES.get(death.limit_source or "")
