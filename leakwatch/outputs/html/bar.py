"""The stacked bar of what took the memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from leakwatch.outputs import usage_text
from leakwatch.outputs.html.device import is_about_a_device
from leakwatch.outputs.html.limits import FAR_RATIO, limit_label, resident_limit
from leakwatch.report import Report, Use
from leakwatch.support import units

COLOURS = 7
# A request can be absurdly large. It is cut off here, so that the uses stay visible.
LONGEST_REQUEST_RATIO = 1.0


@dataclass(frozen=True)
class Segment:
    use: Use
    style: str
    percent: float


@dataclass(frozen=True)
class Bar:
    title: str
    segments: list[Segment]
    limit_label: str | None
    limit_percent: float | None  # None if the limit is unknown, or too far off to draw
    requested_bytes: int
    requested_percent: float


def uses_bar(report: Report) -> Bar | None:
    death = report.out_of_memory
    if death and death.uses:
        title = "What took the memory"
        return _bar(title, death.uses, death.limit, death.limit_source, death.requested)
    peak = usage_text.leading_peak(report)
    if peak is None or not peak.uses or is_about_a_device(report):
        return None
    title = f"What took the memory at the peak of {units.size(peak.bytes)} in {peak.process}"
    limit = resident_limit(report)
    if limit is None:
        return _bar(title, peak.uses)
    is_far = limit.bytes > FAR_RATIO * peak.bytes
    return _bar(title, peak.uses, limit.bytes, limit.source, to_scale=not is_far)


def _bar(
    title: str,
    uses: Sequence[Use],
    limit: int | None = None,
    source: str | None = None,
    requested: int | None = None,
    to_scale: bool = True,
) -> Bar:
    limit, requested = max(limit or 0, 0), max(requested or 0, 0)
    drawn_limit = limit if to_scale else 0
    used = sum(max(use.bytes, 0) for use in uses)
    drawn_request = min(requested, LONGEST_REQUEST_RATIO * max(used, drawn_limit))
    whole = max(used + drawn_request, drawn_limit, 1)

    def percent(amount: float) -> float:
        return round(100 * max(amount, 0) / whole, 2)

    segments = [
        Segment(use, "rest" if _is_rest(use) else f"c{place % COLOURS}", percent(use.bytes))
        for place, use in enumerate(uses)
    ]
    return Bar(
        title,
        segments,
        limit_label(limit, source) if limit else None,
        percent(drawn_limit) if drawn_limit else None,
        requested,
        percent(drawn_request),
    )


def _is_rest(use: Use) -> bool:
    return not (use.holder or use.sites or use.role)
