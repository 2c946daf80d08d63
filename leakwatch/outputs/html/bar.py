"""The stacked bar of what took the memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from leakwatch.outputs import usage_text
from leakwatch.outputs.html.device import is_about_a_device
from leakwatch.outputs.html.limits import FAR_RATIO, LimitLine, limit_line, resident_limit
from leakwatch.report import Report, Use
from leakwatch.support import units

TITLE = "What took the memory"


@dataclass(frozen=True)
class Bar:
    title: str
    uses: Sequence[Use]
    limit: LimitLine | None
    requested_bytes: int = 0  # by the allocation that failed
    reaches_limit: bool = True  # False if the limit is too far off to draw to scale

    def percent(self, amount: float) -> float:
        """Of the bar's width. A request can be absurdly large, so it gets half of that at most."""
        used = sum(max(use.bytes, 0) for use in self.uses)
        limit = self.limit.bytes if self.limit and self.reaches_limit else 0
        longest = max(used, limit)
        whole = max(used + min(self.requested_bytes, longest), limit, 1)
        return round(100 * min(max(amount, 0), longest) / whole, 2)


def uses_bar(report: Report) -> Bar | None:
    death = report.out_of_memory
    if death and death.uses:
        limit = limit_line(death.limit, death.limit_source)
        return Bar(TITLE, death.uses, limit, max(death.requested or 0, 0))
    peak = usage_text.leading_peak(report)
    if peak is None or not peak.uses or is_about_a_device(report):
        return None
    title = f"{TITLE} at the peak of {units.size(peak.bytes)} in {peak.process}"
    limit = limit_line(it.bytes, it.source) if (it := resident_limit(report)) else None
    return Bar(title, peak.uses, limit, 0, not limit or limit.bytes <= FAR_RATIO * peak.bytes)
