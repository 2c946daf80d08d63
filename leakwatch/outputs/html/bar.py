"""The stacked bar of what took the memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from leakwatch.outputs import room_text, usage_text
from leakwatch.outputs.html.limits import FAR_RATIO, LimitLine, limit_line, resident_limit
from leakwatch.report import OutOfMemory, Peak, Report, Use
from leakwatch.support import units

TITLE = "What took the memory"
# The first few of the page's colours are also the roles'.
COLOURS, ROLE_COLOURS = 7, 4
# A process with less than this share of the largest one's memory gets no bar.
MOST_USAGE_BARS, LEAST_USAGE_SHARE = 3, 0.1


@dataclass(frozen=True)
class Bar:
    title: str
    uses: Sequence[Use]
    limit: LimitLine | None
    requested_bytes: int = 0  # by the allocation that failed
    reaches_limit: bool = True  # False if the limit is too far off to draw to scale
    rows: Sequence[tuple[str, str]] = ()  # labelled sentences below the table

    def colour(self, place: int) -> str:
        """Uses with no role take the colours in turn, and are pale if they are none of the program's data."""
        use, first = self.uses[place], ROLE_COLOURS * any(each.role for each in self.uses)
        turn = first + sum(not each.role for each in self.uses[:place]) % (COLOURS - first)
        style = use.role or (f"c{turn}" if use.holder or use.sites else "rest")
        return style + " pale" * bool(use.kind)

    def percent(self, amount: float) -> float:
        """Of the bar's width. A request can be absurdly large, so it gets half of that at most."""
        used = sum(max(use.bytes, 0) for use in self.uses)
        limit = self.limit.bytes if self.limit and self.reaches_limit else 0
        longest = max(used, limit)
        whole = max(used + min(self.requested_bytes, longest), limit, 1)
        return round(100 * min(max(amount, 0), longest) / whole, 2)


def death_bar(death: OutOfMemory | None) -> Bar | None:
    if not (death and death.uses):
        return None
    limit = limit_line(death.limit, death.limit_source)
    return Bar(TITLE, death.uses, limit, max(death.requested or 0, 0))


def host_peak_bar(report: Report) -> Bar | None:
    peak = usage_text.leading_peak(report)
    limit = limit_line(it.bytes, it.source) if (it := resident_limit(report)) else None
    return _peak_bar(peak, limit) if peak else None


def usage_bars(report: Report) -> list[Bar]:
    """The last accounts of the largest processes."""
    entries = sorted((it for it in report.usage if not it.device), key=lambda it: -it.bytes)
    return [
        Bar(
            f"What held the {units.size(it.bytes)} of {it.process}"
            + ("" if it.step is None else f" at step {it.step:,}"),
            it.uses,
            None,
            rows=[("note", it.note)] if it.note else (),
        )
        for it in entries[:MOST_USAGE_BARS]
        if it.uses and it.bytes >= LEAST_USAGE_SHARE * entries[0].bytes
    ]


def device_peak_bar(report: Report, peak: Peak | None, limit: LimitLine | None) -> Bar | None:
    if peak is None:
        return None
    return _peak_bar(peak, limit, room_text.room_rows(room_text.room_at(report, peak)))


def _peak_bar(
    peak: Peak, limit: LimitLine | None, rows: Sequence[tuple[str, str]] = ()
) -> Bar | None:
    device = f" on {peak.device}" if peak.device else ""
    title = f"{TITLE} at the peak of {units.size(peak.bytes)}{device} in {peak.process}"
    is_near = not limit or limit.bytes <= FAR_RATIO * peak.bytes
    return Bar(title, peak.uses, limit, 0, is_near, rows) if peak.uses else None
