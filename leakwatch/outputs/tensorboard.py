"""Which scalars and text TensorBoard gets. Sizes are in MiB."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from leakwatch.outputs import text
from leakwatch.outputs.events import EventFile
from leakwatch.outputs.headline import headline
from leakwatch.readings import MIB, Count, LineStat
from leakwatch.report import Report

# Tags are few enough to scroll through: each family admits this many names.
MOST_NAMES = {
    "objects": 20,
    "sites": 16,
    "tracemalloc": 24,
    "workers": 16,
    "roles": 12,
    "nodes": 16,
}
# Points are this share of the run's age apart, up to the longest gap.
GAP_SHARE = 1 / 60
LONGEST_GAP_SECONDS = 30.0

_Scalars = Iterator[tuple[str, float]]


def _safe(name: str) -> str:
    """A user's name as one part of a tag."""
    return re.sub(r"[^\w.:-]+", "_", name).encode(errors="replace").decode()[:60]


class TensorBoardWriter:
    def __init__(self) -> None:
        self._file = EventFile()
        self._names: dict[str, set[str]] = defaultdict(set)
        self._last: dict[str, float] = {}
        self._blamed: set[str] = set()
        self._news: object = None
        self._next_seconds = 0.0

    def log_report(self, folder: Path, step: int, report: Report, count: Count | None) -> None:
        age = (report.updated or 0) - (report.started or 0)
        states = [(f.key, f.confidence, f.active, f.holder) for f in report.findings]
        news, texts = (report.verdict, report.state, states, report.notes), {}
        has_news = news != self._news and (report.verdict != "undecided" or self._news is None)
        if has_news or not self._file.is_in(folder):
            # Indented, so that Markdown shows it as it is, whatever the user's text holds.
            lines = text.diagnosis(report).splitlines()
            texts["leakwatch/diagnosis"] = "".join(f"    {line}\n" for line in lines)
        if texts or count or age >= self._next_seconds or report.state != "running":
            self._next_seconds = age + min(age * GAP_SHARE, LONGEST_GAP_SECONDS)
            scalars = [*self._vitals(report), *self._sites(report), *self._workers(report)]
            self._write(folder, step, scalars + list(self._objects(count) if count else ()), texts)
            self._news = news

    def log_snapshot(self, folder: Path, step: int, stats: list[LineStat]) -> None:
        scalars = []
        for stat in stats:
            name = _safe(f"{os.path.basename(stat.file)}:{stat.line}")
            if name in self._blamed or self._admits("tracemalloc", name):
                scalars += [
                    (f"tracemalloc/{name}/bytes_mib", stat.bytes / MIB),
                    (f"tracemalloc/{name}/bytes_diff_mib", stat.bytes_diff / MIB),
                    (f"tracemalloc/{name}/blocks", stat.blocks),
                    (f"tracemalloc/{name}/blocks_diff", stat.blocks_diff),
                ]
        self._write(folder, step, scalars, {})

    def _write(
        self, folder: Path, step: int, scalars: list[tuple[str, float]], texts: dict[str, str]
    ) -> None:
        self._file.write(folder, step, {f"leakwatch/{tag}": value for tag, value in scalars}, texts)

    def _admits(self, family: str, name: str) -> bool:
        names = self._names[family]
        if len(names) < MOST_NAMES[family]:
            names.add(name)
        return name in names

    def _with_diff(self, tag: str, value: float) -> _Scalars:
        yield tag, value
        yield f"{tag}_diff", value - self._last.get(tag, value)
        self._last[tag] = value

    def _vitals(self, report: Report) -> _Scalars:
        main, figures = report.processes[0], headline(report)
        yield from self._with_diff("rss", figures.pop("rss"))
        yield from figures.items()
        if main.growth_per_second is not None:
            yield "rss_growth_mib_per_min", main.growth_per_second * 60 / MIB
        for name, value in vars(main.vitals).items() if main.vitals else ():
            if value is not None and name != "rss_bytes":
                tag = f"vitals/{name.removesuffix('_bytes')}"
                value = value / MIB if name.endswith("_bytes") else value
                yield from self._with_diff(tag, value) if name == "heap_bytes" else [(tag, value)]
        if report.forecast and report.forecast.seconds is not None:
            yield "minutes_to_limit", report.forecast.seconds / 60
        for node in report.nodes:
            name = _safe(node.name or "")[:8]
            if node.object_store_bytes is not None and self._admits("nodes", name):
                yield f"object_store/{name}", node.object_store_bytes / MIB

    def _sites(self, report: Report) -> _Scalars:
        live: dict[str, float] = defaultdict(float)
        for finding in report.findings:
            for site in finding.sites[:3]:
                place = f"{os.path.basename(site.file)}:{site.line}" if site.file else site.native
                if site.bytes and self._admits("sites", name := _safe(place or "native")):
                    live[name] += site.bytes / MIB
        self._blamed = set(live)
        for name, amount in live.items():
            yield from self._with_diff(f"sites/{name}/live", amount)

    def _workers(self, report: Report) -> _Scalars:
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

    def _objects(self, count: Count) -> _Scalars:
        yield "objects/total", count.total
        if count.diff is not None:
            yield "objects/total_diff", count.diff
        for kind, diff in count.growing:
            if self._admits("objects", name := _safe(kind)):
                yield f"objects/diff/{name}", diff
