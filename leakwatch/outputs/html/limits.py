"""Which limit the page measures a run against."""

from __future__ import annotations

from leakwatch.report import Limit, OutOfMemory, Report
from leakwatch.support import units

# Drawn to scale, a limit this many times the memory in use would flatten the picture.
FAR_RATIO = 3

_SOURCES = {"ulimit -v": "address space", "ulimit -d": "address space", "/dev/shm": "shared memory"}
_RESOURCES = {"gpu": "GPU memory", "shared_memory": "shared memory", "descriptors": "descriptors"}


def resident_limit(report: Report) -> Limit | None:
    """The limit on resident memory, with what was in use under it at the last reading."""
    limits = [node.limit for node in report.nodes[:1] if node.limit]
    if (forecast := report.forecast) and forecast.resource == "memory":
        limits.insert(0, Limit(forecast.limit_source, forecast.limit, forecast.used))
    return next((each for each in limits if _is_resident(each)), None)


def _is_resident(limit: Limit) -> bool:
    return (limit.bytes or 0) > 0 and limit.source not in _SOURCES


def other_resource(death: OutOfMemory) -> str | None:
    """What ran out, if it was not resident memory."""
    return _RESOURCES.get(death.resource) or _SOURCES.get(death.limit_source or "")


def limit_label(limit_bytes: int, source: str | None) -> str:
    return f"limit: {units.size(limit_bytes)}" + (f" ({source})" if source else "")
