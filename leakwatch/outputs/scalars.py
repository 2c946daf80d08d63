"""Turns a report into scalar metrics, by tag. Sizes are in MiB."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from leakwatch.model.readings import MIB, LineStat, ObjectCounts
from leakwatch.outputs.output import Update
from leakwatch.outputs.tags import Tags, safe
from leakwatch.report import COUNTED_KINDS, Report

# A line in a tracemalloc snapshot gets curves if it changed by this share of the largest change.
LEAST_SHARE = 0.1

_Pairs = Iterator[tuple[str, float]]


def headline(report: Report) -> dict[str, float]:
    """The few metrics that also go to a framework's own logger. The keys never vary, since some
    loggers fix their columns at the first row."""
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


class Scalars:
    """Makes each update's metrics, and remembers the last values in order to give differences.

    TensorBoard sorts its cards by tag, so `at_a_glance` repeats the few that should come first.
    """

    def __init__(self) -> None:
        self._tags = Tags()
        self._last: dict[str, float] = {}

    def of(self, update: Update) -> dict[str, float]:
        report, count = update.report, update.count
        scalars = [
            *self._vitals(report),
            *self._sites(report),
            *self._workers(report),
            *self._devices(report),
            *self._snapshot(update.line_stats, report),
            *(self._objects(count) if count else ()),
        ]
        return {f"leakwatch/{tag}": value for tag, value in scalars}

    def _snapshot(self, stats: Sequence[LineStat], report: Report) -> _Pairs:
        blamed = {(site.file, site.line) for each in report.findings for site in each.sites[:1]}
        least = LEAST_SHARE * max((abs(stat.bytes_diff) for stat in stats), default=0)
        for stat in stats:
            line = stat.file, stat.line
            stands_out = abs(stat.bytes_diff) > least and self._tags.admit("tracemalloc", line)
            if stands_out or line in blamed or self._tags.has("tracemalloc", line):
                name = self._tags.place(*line)
                yield f"tracemalloc/{name}/bytes_mib", stat.bytes / MIB
                yield f"tracemalloc/{name}/bytes_diff_mib", stat.bytes_diff / MIB
                yield f"tracemalloc/{name}/blocks", stat.blocks
                yield f"tracemalloc/{name}/blocks_diff", stat.blocks_diff

    def _with_diff(self, tag: str, value: float) -> _Pairs:
        yield tag, value
        yield f"{tag}_diff", value - self._last.get(tag, value)
        self._last[tag] = value

    def _vitals(self, report: Report) -> _Pairs:
        main, figures = report.processes[0], headline(report)
        yield from self._with_diff("rss", figures.pop("rss"))
        yield from figures.items()
        yield "at_a_glance/total", figures["total"]
        peaks = [peak for peak in report.peaks if not peak.device]
        for peak in peaks[:1]:
            yield "peak", peak.bytes / MIB
        for peak in sorted(peaks[1:], key=lambda peak: peak.bytes)[-1:]:
            yield "workers/peak", peak.bytes / MIB
        if main.growth_per_second is not None:
            yield "rss_growth_mib_per_min", main.growth_per_second * 60 / MIB
        for name, value in vars(main.vitals).items() if main.vitals else ():
            if value is not None and name not in (
                "rss_bytes",
                "high_water_bytes",
                "imported_bytes",
            ):
                tag = f"vitals/{name.removesuffix('_bytes')}"
                value = value / MIB if name.endswith("_bytes") else value
                yield from self._with_diff(tag, value) if name == "heap_bytes" else [(tag, value)]
        if report.forecast and report.forecast.seconds is not None:
            yield "minutes_to_limit", report.forecast.seconds / 60
        for node in report.nodes:
            name = safe(node.name or "")[:8]
            if node.object_store_bytes is not None and self._tags.admit("nodes", name):
                yield f"object_store/{name}", node.object_store_bytes / MIB

    def _sites(self, report: Report) -> _Pairs:
        live: dict[str, float] = defaultdict(float)
        leading = set()
        for finding in report.findings:
            for site in finding.sites[:3]:
                if site.bytes and self._tags.admit("sites", (site.file or site.native, site.line)):
                    place = site.file and self._tags.place(site.file, site.line)
                    live[name := place or safe(site.native or "native")] += site.bytes / MIB
                    if site is finding.sites[0] or not finding.sites[0].bytes:
                        leading.add(name)
        for name, amount in live.items():
            yield from self._with_diff(f"sites/{name}/live", amount)
            if name in leading and self._tags.admit("at_a_glance/line", name):
                yield f"at_a_glance/line/{name}", amount

    def _workers(self, report: Report) -> _Pairs:
        growing = {(finding.node, finding.pid) for finding in report.findings}
        by_role: dict[str, list[float]] = defaultdict(list)
        for process in report.processes[1:]:
            if process.alive and process.vitals:
                by_role[safe(process.role)].append(process.vitals.own_bytes / MIB)
                has_finding = (process.node, process.pid) in growing
                if has_finding and self._tags.admit("workers", name := safe(process.name)):
                    yield f"workers/{name}", process.vitals.anonymous_bytes / MIB
                    if self._tags.admit("at_a_glance/worker", name):
                        yield f"at_a_glance/worker/{name}", process.vitals.anonymous_bytes / MIB
        for role, amounts in by_role.items():
            if self._tags.admit("roles", role):
                yield f"workers/{role}/total", sum(amounts)
                yield f"workers/{role}/worst", max(amounts)

    def _devices(self, report: Report) -> _Pairs:
        living = [each for each in report.processes if each.alive]
        if amounts := [device.allocated_bytes for each in living for device in each.devices]:
            yield "at_a_glance/gpu", max(amounts) / MIB
        for process in living:
            owner = "" if process is report.processes[0] else f"{safe(process.name)}/"
            for device in process.devices:
                if self._tags.admit("gpu", name := owner + safe(device.name)):
                    yield from self._with_diff(
                        f"gpu/{name}/allocated", device.allocated_bytes / MIB
                    )
                    yield f"gpu/{name}/high", device.high_bytes / MIB
                    yield f"gpu/{name}/reserved", device.reserved_bytes / MIB

    def _objects(self, count: ObjectCounts) -> _Pairs:
        yield "objects/total", count.total
        if count.diff is not None:
            yield "objects/total_diff", count.diff
        for kind, diff in count.growing:
            if self._tags.admit("objects", name := safe(kind)):
                yield f"objects/diff/{name}", diff
