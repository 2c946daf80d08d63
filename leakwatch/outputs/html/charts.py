"""The geometry of a chart of memory over time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from leakwatch.outputs.html.series import Point
from leakwatch.support import units

WIDTH, HEIGHT = 760, 230
MOST_POINTS = 400
# A generous mean for the labels' font, since only the browser can measure text.
LETTER_WIDTH = 7
ROW_HEIGHT = 18


@dataclass(frozen=True)
class Mark:
    """A moment to point out. One whose amount is unknown is only a vertical line."""

    style: str
    text: str
    seconds: float
    bytes: float | None


@dataclass(frozen=True)
class Label:
    """Text beside a point, on the side that has room for it."""

    text: str
    x: float
    y: float

    @property
    def is_on_left(self) -> bool:
        return self.x > min(LETTER_WIDTH * len(self.text), WIDTH / 2)


@dataclass(frozen=True)
class Pin:
    """A mark as drawn: a line from its label, in a row above the plot, down to its point."""

    style: str
    label: Label
    y: float | None


@dataclass(frozen=True)
class Chart:
    title: str
    curves: dict[str, str]  # SVG points, by name
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    limit: Label | None = None
    forecast: str | None = None  # the polygon of its range
    neighbours: str | None = None  # the line from this run's total up to all that is in use
    pins: Sequence[Pin] = ()
    note: str | None = None
    size: tuple[int, int] = (WIDTH, HEIGHT)

    @property
    def headroom(self) -> int:
        return 10 + ROW_HEIGHT * len(self.pins)


def chart(
    title: str,
    curves: Mapping[str, list[Point]],
    *,
    limit: tuple[int, str] | None = None,
    forecast: Sequence[Point] = (),
    neighbours: Sequence[Point] = (),
    marks: Sequence[Mark] = (),
    note: str | None = None,
) -> Chart:
    """`limit` is its size with its label."""
    scale = _Scale.fitting(
        [
            *(point for points in (*curves.values(), forecast, neighbours) for point in points),
            *((mark.seconds, mark.bytes or 0) for mark in marks),
            (0, limit[0] if limit else 0),
        ]
    )
    unit, suffix = next(
        (unit, suffix)
        for unit, suffix in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))
        if scale.most_x >= 3 * unit or unit == 1
    )
    pins = _pins(marks, scale)
    return Chart(
        title,
        {name: scale.points(_envelope(points)) for name, points in curves.items()},
        [(scale.x(n * unit), f"{n:g} {suffix}") for n in _ticks(scale.most_x / unit)],
        [(scale.y(amount), units.size(amount)) for amount in _byte_ticks(scale.most_y)],
        limit=_limit_label(limit[1], scale.y(limit[0]), pins) if limit else None,
        forecast=scale.points(forecast),
        neighbours=scale.points(neighbours),
        pins=pins,
        note=note,
    )


@dataclass(frozen=True)
class _Scale:
    most_x: float
    most_y: float

    @classmethod
    def fitting(cls, points: Sequence[Point]) -> _Scale:
        return cls(max(1, *(x for x, _ in points)), 1.1 * max(1, *(y for _, y in points)))

    def x(self, seconds: float) -> float:
        return round(WIDTH * seconds / self.most_x, 1)

    def y(self, amount: float) -> float:
        return round(HEIGHT * (1 - amount / self.most_y), 1)

    def points(self, points: Sequence[Point]) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points)


def _pins(marks: Sequence[Mark], scale: _Scale) -> list[Pin]:
    """The marks nearest the edges get the highest rows, so that their lines miss other labels."""
    inner_first = sorted(marks, key=lambda mark: abs(scale.x(mark.seconds) - WIDTH / 2))
    return [
        Pin(
            mark.style,
            Label(mark.text, scale.x(mark.seconds), -ROW_HEIGHT * row - 8),
            None if mark.bytes is None else scale.y(mark.bytes),
        )
        for row, mark in enumerate(inner_first)
    ]


def _limit_label(text: str, y: float, pins: Sequence[Pin]) -> Label:
    """At the left end of the line, or just past the pins that would cross it there."""
    x = 0.0
    for crossing in sorted(pin.label.x for pin in pins):
        if crossing < x + LETTER_WIDTH * len(text):
            x = crossing
    return Label(text, x, y)


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 6))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= most)
    return [round(gap * number, 6) for number in range(int(most / gap) + 1)]


def _byte_ticks(most: float) -> range:
    """A power of two apart, so that they are round in binary units."""
    return range(0, int(most) + 1, 1 << int(most / 6).bit_length())


def _envelope(points: list[Point]) -> list[Point]:
    """Few enough points to draw, with each stretch's lowest and highest."""
    if len(points) < 2:
        return points * 2  # a line of no length is drawn as a dot
    size = math.ceil(2 * len(points) / MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [
        point
        for stretch in stretches
        for point in sorted({pick(stretch, key=lambda point: point[1]) for pick in (min, max)})
    ]
