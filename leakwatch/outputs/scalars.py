"""From a report to its metrics, by tag. Sizes are in MiB."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from leakwatch.outputs.output import Update
from leakwatch.readings import MIB, Count, LineStat
from leakwatch.report import COUNTED_KINDS, Report

# Tags are few enough to scroll through: each family admits this many names.
MOST_NAMES = {
    "objects": 20,
    "sites": 16,
    "tracemalloc": 24,
    "workers": 16,
    "roles": 12,
    "nodes": 16,
    "gpu": 16,
}

_Pairs = Iterator[tuple[str, float]]


def headline(report: Report) -> dict[str, float]:
    """The few that also go through a framework's own logger. They always have the same keys, since
    some loggers fix their columns at the first row."""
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


def _safe(name: str) -> str:
    """A user's name as one part of a tag."""
    return re.sub(r"[^\w.:-]+", "_", name).encode(errors="replace").decode()[:60]


class Scalars:
    """Remembers which names it has admitted, and their last values for the diffs."""

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = defaultdict(set)
        self._last: dict[str, float] = {}
        self._blamed: set[str] = set()

    def of(self, update: Update) -> dict[str, float]:
        report, count = update.report, update.count
        scalars = [
            *self._vitals(report),
            *self._sites(report),
            *self._workers(report),
            *self._devices(report),
        ]
        scalars += [*self._snapshot(update.line_stats), *(self._objects(count) if count else ())]
        return {f"leakwatch/{tag}": value for tag, value in scalars}

    def _snapshot(self, stats: Sequence[LineStat]) -> _Pairs:
        for stat in stats:
            name = _safe(f"{os.path.basename(stat.file)}:{stat.line}")
            if name in self._blamed or self._admits("tracemalloc", name):
                yield f"tracemalloc/{name}/bytes_mib", stat.bytes / MIB
                yield f"tracemalloc/{name}/bytes_diff_mib", stat.bytes_diff / MIB
                yield f"tracemalloc/{name}/blocks", stat.blocks
                yield f"tracemalloc/{name}/blocks_diff", stat.blocks_diff

    def _admits(self, family: str, name: str) -> bool:
        names = self._names[family]
        if len(names) < MOST_NAMES[family]:
            names.add(name)
        return name in names

    def _with_diff(self, tag: str, value: float) -> _Pairs:
        yield tag, value
        yield f"{tag}_diff", value - self._last.get(tag, value)
        self._last[tag] = value

    def _vitals(self, report: Report) -> _Pairs:
        main, figures = report.processes[0], headline(report)
        yield from self._with_diff("rss", figures.pop("rss"))
        yield from figures.items()
        peaks = [peak for peak in report.peaks if not peak.device]
        for peak in peaks[:1]:
            yield "peak", peak.bytes / MIB
        for peak in sorted(peaks[1:], key=lambda peak: peak.bytes)[-1:]:
            yield "workers/peak", peak.bytes / MIB
        if main.growth_per_second is not None:
            yield "rss_growth_mib_per_min", main.growth_per_second * 60 / MIB
        for name, value in vars(main.vitals).items() if main.vitals else ():
            if value is not None and name not in ("rss_bytes", "high_water_bytes"):
                tag = f"vitals/{name.removesuffix('_bytes')}"
                value = value / MIB if name.endswith("_bytes") else value
                yield from self._with_diff(tag, value) if name == "heap_bytes" else [(tag, value)]
        if report.forecast and report.forecast.seconds is not None:
            yield "minutes_to_limit", report.forecast.seconds / 60
        for node in report.nodes:
            name = _safe(node.name or "")[:8]
            if node.object_store_bytes is not None and self._admits("nodes", name):
                yield f"object_store/{name}", node.object_store_bytes / MIB

    def _sites(self, report: Report) -> _Pairs:
        live: dict[str, float] = defaultdict(float)
        for finding in report.findings:
            for site in finding.sites[:3]:
                place = f"{os.path.basename(site.file)}:{site.line}" if site.file else site.native
                if site.bytes and self._admits("sites", name := _safe(place or "native")):
                    live[name] += site.bytes / MIB
        self._blamed = set(live)
        for name, amount in live.items():
            yield from self._with_diff(f"sites/{name}/live", amount)

    def _workers(self, report: Report) -> _Pairs:
        growing = {(finding.node, finding.pid) for finding in report.findings}
        by_role: dict[str, list[float]] = defaultdict(list)
        for process in report.processes[1:]:
            if process.alive and process.vitals:
                by_role[_safe(process.role)].append(process.vitals.own_bytes / MIB)
                has_finding = (process.node, process.pid) in growing
                if has_finding and self._admits("workers", name := _safe(process.name)):
                    yield f"workers/{name}", process.vitals.anonymous_bytes / MIB
        for role, amounts in by_role.items():
            if self._admits("roles", role):
                yield f"workers/{role}/total", sum(amounts)
                yield f"workers/{role}/worst", max(amounts)

    def _devices(self, report: Report) -> _Pairs:
        for process in (each for each in report.processes if each.alive):
            owner = "" if process is report.processes[0] else f"{_safe(process.name)}/"
            for device in process.devices:
                if self._admits("gpu", name := owner + _safe(device.name)):
                    yield from self._with_diff(
                        f"gpu/{name}/allocated", device.allocated_bytes / MIB
                    )
                    yield f"gpu/{name}/high", device.high_bytes / MIB
                    yield f"gpu/{name}/reserved", device.reserved_bytes / MIB

    def _objects(self, count: Count) -> _Pairs:
        yield "objects/total", count.total
        if count.diff is not None:
            yield "objects/total_diff", count.diff
        for kind, diff in count.growing:
            if self._admits("objects", name := _safe(kind)):
                yield f"objects/diff/{name}", diff
