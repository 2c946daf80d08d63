"""The few figures that also go through a framework's own logger."""

from __future__ import annotations

from leakwatch.readings import MIB
from leakwatch.report import COUNTED_KINDS, Report


def headline(report: Report) -> dict[str, float]:
    """Always the same keys, since some loggers fix their columns at the first row."""
    main = report.processes[0].vitals
    workers = [each.vitals for each in report.processes[1:] if each.alive and each.vitals]
    leaks = [each for each in report.findings if each.verdict == "leak"]
    rates = [
        each.per_second or 0 for each in leaks if each.active and each.kind not in COUNTED_KINDS
    ]
    rss = main.rss_bytes if main else 0
    return {
        "rss": rss / MIB,
        "total": (rss + sum(each.own_bytes for each in workers)) / MIB,
        "leaks": len(leaks),
        "leak_mib_per_min": sum(rates) * 60 / MIB,
    }
