"""The geometry of the page's charts of memory over time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from leakwatch.outputs import units
from leakwatch.outputs.history import Record
from leakwatch.report import Forecast, Report

WIDTH, HEIGHT = 760, 230
MOST_POINTS = 400
MOST_CURVES = 8
_KINDS = {
    "anonymous_bytes": "anonymous (resident)",
    "heap_bytes": "heap in use",
    "allocator_free_bytes": "freed, kept by the allocator",
    "file_bytes": "mapped files and libraries",
    "shared_bytes": "shared memory",
    "gpu_allocated_bytes": "GPU",
}

_Points = list[tuple[float, float]]


@dataclass
class Chart:
    title: str
    curves: dict[str, str]  # SVG points, by name
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    limit: tuple[float, str] | None = None
    forecast: str | None = None  # the polygon of its range
    size: tuple[int, int] = field(default=(WIDTH, HEIGHT))


def charts(report: Report, history: Iterable[Record]) -> list[Chart]:
    if not report.processes:
        return []
    growing = [finding.process for finding in report.findings]
    focus = (growing or [report.processes[0].name])[0]
    by_process: dict[str, _Points] = defaultdict(list)
    by_kind: dict[str, _Points] = defaultdict(list)
    total: _Points = []
    for record in history:
        # All of the main process, which comes first, and what is each other's alone.
        amounts = {
            name: (row["private_bytes"] or row["anonymous_bytes"] if place else row["rss_bytes"])
            or 0
            for place, (name, row) in enumerate(record.processes.items())
        }
        total.append((record.seconds, sum(amounts.values())))
        for name, amount in amounts.items():
            by_process[name].append((record.seconds, amount))
        for column, value in record.processes.get(focus, {}).items():
            if column in _KINDS and value:
                by_kind[_KINDS[column]].append((record.seconds, value))
    if len(total) < 2 or not total[-1][0]:
        return []
    names = sorted(by_process, key=lambda name: (name not in growing, -by_process[name][-1][1]))
    made = [_chart("Memory by process", {name: by_process[name] for name in names[:MOST_CURVES]})]
    if by_kind:
        made.append(_chart(f"Memory by kind, in {focus}", by_kind))
    forecast = report.forecast
    if forecast and forecast.resource == "memory":
        made.append(_against_limit(total, forecast))
    elif report.nodes and (limit := report.nodes[0].limit):
        made.append(
            _against_limit(total, Forecast("memory", limit.bytes, limit.source, limit.used_bytes))
        )
    return made


def _against_limit(total: _Points, forecast: Forecast) -> Chart:
    now, others = total[-1][0], max(forecast.used - total[-1][1], 0)
    curves = {"this run": total}
    if others > forecast.limit / 100:
        curves["with what else was under the limit"] = [(x, y + others) for x, y in total]
    early, late = forecast.seconds_range or (0, 0)
    most_x, most_y = now + late, forecast.limit
    chart = _chart("The limit and the forecast", curves, most_x, most_y)
    scale = _Scale.fitting(curves, most_x, most_y)
    chart.limit = (
        scale.y(forecast.limit),
        f"limit: {units.size(forecast.limit)} ({forecast.limit_source})",
    )
    if late:
        chart.forecast = scale.points(
            [(now, forecast.used), (now + early, most_y), (most_x, most_y)]
        )
    return chart


@dataclass(frozen=True)
class _Scale:
    most_x: float
    most_y: float

    @classmethod
    def fitting(cls, curves: Mapping[str, _Points], most_x: float, most_y: float) -> _Scale:
        every = [point for points in curves.values() for point in points]
        return cls(
            max(most_x, *(x for x, _ in every), 1), 1.08 * max(most_y, *(y for _, y in every), 1)
        )

    def x(self, seconds: float) -> float:
        return round(WIDTH * seconds / self.most_x, 1)

    def y(self, amount: float) -> float:
        return round(HEIGHT * (1 - amount / self.most_y), 1)

    def points(self, points: _Points) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points)


def _chart(
    title: str, curves: Mapping[str, _Points], most_x: float = 0, most_y: float = 0
) -> Chart:
    scale = _Scale.fitting(curves, most_x, most_y)
    unit, suffix = next(
        (unit, suffix)
        for unit, suffix in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))
        if scale.most_x >= 3 * unit or unit == 1
    )
    byte_unit = 1024 ** int(math.log(max(scale.most_y / 3, 1), 1024))
    return Chart(
        title,
        {name: scale.points(_envelope(points)) for name, points in curves.items()},
        [(scale.x(n * unit), f"{n:g} {suffix}") for n in _ticks(scale.most_x / unit)],
        [
            (scale.y(n * byte_unit), units.size(n * byte_unit))
            for n in _ticks(scale.most_y / byte_unit)
        ],
    )


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 6))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= most)
    return [round(gap * number, 6) for number in range(int(most / gap) + 1)]


def _envelope(points: _Points) -> _Points:
    """Few enough points to draw, with each stretch's lowest and highest."""
    size = math.ceil(2 * len(points) / MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [
        point
        for stretch in stretches
        for point in sorted({pick(stretch, key=lambda point: point[1]) for pick in (min, max)})
    ]
