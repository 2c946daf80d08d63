"""The leading chart: the run's total, with its limit, its peak and its death."""

from __future__ import annotations

import math

from leakwatch.outputs import usage_text
from leakwatch.outputs.html.charts import Chart, Mark, chart
from leakwatch.outputs.html.limits import FAR_RATIO, limit_line, other_resource, resident_limit
from leakwatch.outputs.html.series import Point, Series
from leakwatch.report import OutOfMemory, Report
from leakwatch.support import units

TITLE = "Memory of the whole run"
# What other programs use under the limit is drawn only if it is this share of it, or more.
LEAST_NEIGHBOURS = 0.02


def total_chart(report: Report, series: Series) -> Chart | None:
    if not series.total:
        return None
    curve, marks = list(series.total), []
    if peak := _peak(report, series):
        marks.append(peak)
        if peak.seconds:  # one from before the watch is only a dot on the axis
            curve.append((peak.seconds, peak.bytes or 0))
    curve.sort()
    if report.out_of_memory:
        return _until_death(report, report.out_of_memory, series, curve, marks)
    now, last = series.total[-1]
    if report.state == "killed":
        marks.append(Mark("killed", "killed", curve[-1][0], None))
    limit, curves = resident_limit(report), {"this run": curve}
    if not (limit and (line := limit_line(limit.bytes, limit.source))):
        return chart(TITLE, curves, marks=marks)
    forecast = [] if _is_forecast_far(report, now) else forecast_range(report, now)
    if not forecast and limit.bytes > FAR_RATIO * max(amount for _, amount in curve):
        note = f"{line.label}, above this chart; {units.size(limit.used_bytes)} of it in use"
        return chart(TITLE, curves, marks=marks, note=note)
    others = _neighbours(now, last, limit.used_bytes, limit.bytes)
    return chart(TITLE, curves, limit=line, forecast=forecast, neighbours=others, marks=marks)


def forecast_chart(report: Report, series: Series) -> Chart | None:
    """A forecast that reaches too far to share the leading chart."""
    limit, now = resident_limit(report), series.total[-1][0] if series.total else None
    if report.out_of_memory or not limit or now is None or not _is_forecast_far(report, now):
        return None
    line, forecast = limit_line(limit.bytes, limit.source), forecast_range(report, now)
    return chart("If the growth goes on", {"this run": series.total}, limit=line, forecast=forecast)


def _is_forecast_far(report: Report, now: float) -> bool:
    """Whether the forecast would squeeze what was measured into a corner."""
    return any(seconds > FAR_RATIO * now for seconds, _ in forecast_range(report, now))


def _until_death(
    report: Report, death: OutOfMemory, series: Series, curve: list[Point], marks: list[Mark]
) -> Chart:
    seconds = seconds_at(report, death.time)
    if seconds is None:
        seconds = curve[-1][0]
    words = "ran out" + at_step(death.step)
    if resource := other_resource(death):
        marks = [*marks, Mark("death", words, seconds, None)]
        note = f"This is the host's resident memory. The run ran out of {resource}."
        return chart(TITLE, {"this run": curve}, marks=marks, note=note)
    limit = limit_line(death.limit, death.limit_source)
    used = death.used if death.used and death.used > 0 else None
    neighbours: list[Point] = []
    if used:
        own = _own_bytes(report, death, used, series.total, seconds)
        neighbours = _neighbours(seconds, own, used, limit.bytes if limit else used)
        curve = sorted([*curve, (seconds, own if neighbours else used)])
        words += f", with {units.size(used)} in use"
    marks = [*marks, Mark("death", words, seconds, used)]
    return chart(TITLE, {"this run": curve}, limit=limit, neighbours=neighbours, marks=marks)


def _own_bytes(
    report: Report, death: OutOfMemory, used: int, total: list[Point], seconds: float
) -> float:
    """The run's part of what was in use at its death, which counts all that is under the limit."""
    before = min(_nearest(total, seconds), used)
    if death.why == "neighbours":
        return before
    limit = resident_limit(report)
    if limit is None or limit.source != death.limit_source or limit.used_bytes >= used:
        return used
    return max(used - max(limit.used_bytes - total[-1][1], 0), before)


def _peak(report: Report, series: Series) -> Mark | None:
    """A worker's RSS counts pages that it shares, so only its rise is added to the total."""
    peak = usage_text.leading_peak(report)
    if peak is None or not peak.bytes > 0:
        return None
    seconds = seconds_at(report, peak.time)
    when = at_step(peak.step) if peak.time else ", before the watch began"
    total = _nearest(series.total, seconds or 0)
    if rss := series.rss_by_process.get(peak.process):
        total += max(peak.bytes - _nearest(rss, seconds or 0), 0)
    where = f" in {peak.process}" if len(report.processes) > 1 else ""
    words = f"peak: {units.size(peak.bytes)}{where}{when}"
    return Mark("peak", words, seconds or 0, max(total, peak.bytes))


def forecast_range(report: Report, now: float, device: str | None = None) -> list[Point]:
    """The corners of the area between the earliest and the latest time at which the limit is met."""
    forecast, wanted = report.forecast, ("gpu" if device else "memory", device)
    if not (forecast and forecast.seconds_range) or (forecast.resource, forecast.device) != wanted:
        return []
    early, late = forecast.seconds_range
    return [(now, forecast.used), (now + early, forecast.limit), (now + late, forecast.limit)]


def _neighbours(seconds: float, own: float, used: int, limit_bytes: int) -> list[Point]:
    """What others take is known only for the last moment, so it is a vertical line."""
    return [(seconds, own), (seconds, used)] if used - own > LEAST_NEIGHBOURS * limit_bytes else []


def seconds_at(report: Report, time: float | None) -> float | None:
    if time is None or report.started is None or not math.isfinite(time - report.started):
        return None
    return max(time - report.started, 0)


def _nearest(points: list[Point], seconds: float) -> float:
    return min(points, key=lambda point: abs(point[0] - seconds))[1]


def at_step(step: int | None) -> str:
    return "" if step is None else f" at step {step:,}"
