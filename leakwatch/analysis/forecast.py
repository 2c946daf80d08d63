"""When the growth that has been found reaches a limit, and whether the run ends before that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from leakwatch.report import Finding, Forecast, Limit, Node, Process

# Rates are held to within a quarter, so that is the range given.
RATE_MARGIN = 1.25
# Training is stopped with this share of the limit left, or this long before it, if that is sooner.
STOP_SHARE = 0.05
STOP_SECONDS = 10.0

_NOT_HOST_MEMORY = ("threads", "descriptors", "processes", "gpu", "mapped")


@dataclass(frozen=True)
class Pace:
    step: int | None = None
    steps_per_second: float | None = None
    planned_steps: int | None = None


def forecast(
    findings: Sequence[Finding], processes: Sequence[Process], nodes: Sequence[Node], pace: Pace
) -> Forecast | None:
    """The limit that is reached first."""
    growing = [finding for finding in findings if finding.active and finding.per_second]
    forecasts = []
    for node in nodes:
        memory = [f for f in growing if f.node == node.name and f.kind not in _NOT_HOST_MEMORY]
        memory = _with_known_end(memory)
        if node.limit and memory:
            forecasts.append(replace(_forecast(memory, node.limit, pace), node=node.name))
    opening = {(f.node, f.pid) for f in growing if f.kind == "descriptors"}
    for process in processes:
        place = (process.node, process.pid)
        if place in opening and process.descriptor_limit and process.vitals:
            limit = Limit("ulimit -n", process.descriptor_limit, process.vitals.descriptors or 0)
            own = [f for f in growing if f.kind == "descriptors" and (f.node, f.pid) == place]
            forecasts.append(
                replace(_forecast(own, limit, pace), resource="descriptors", node=process.node)
            )
    return min(forecasts, key=lambda each: _or_never(each.seconds), default=None)


def is_imminent(forecast: Forecast | None) -> bool:
    if forecast is None or forecast.seconds is None:
        return False
    near = forecast.limit - forecast.used < STOP_SHARE * forecast.limit
    return near or forecast.seconds < STOP_SECONDS


def _with_known_end(findings: Sequence[Finding]) -> list[Finding]:
    """Leaked blocks pin the free space between them, which then grows for as long as they do."""
    leaking = {each.pid for each in findings if each.verdict == "leak"}
    pinned = [
        replace(each, verdict="leak") if each.kind == "allocator" and each.pid in leaking else each
        for each in findings
    ]
    return [each for each in pinned if each.verdict == "leak" or each.ceiling is not None]


def _or_never(seconds: float | None) -> float:
    return math.inf if seconds is None else seconds


def _forecast(findings: Sequence[Finding], limit: Limit, pace: Pace) -> Forecast:
    result = Forecast(
        "memory", limit.bytes, limit.source, limit.used_bytes, planned_steps=pace.planned_steps
    )
    seconds = _seconds_to_fill(findings, max(limit.bytes - limit.used_bytes, 0))
    if seconds is None:
        return replace(result, fits=True)
    early, late = seconds / RATE_MARGIN, seconds * RATE_MARGIN
    result = replace(result, seconds=seconds, seconds_range=(early, late))
    # The findings' own pace takes in the pauses for updates and evaluation, as their rates do.
    fastest = max(findings, key=lambda finding: finding.per_second or 0)
    speed = (fastest.per_second or 0) / fastest.per_step if fastest.per_step else None
    speed = speed or pace.steps_per_second
    if pace.step is None or not speed:
        return result
    step, first, last = (pace.step + round(speed * time) for time in (seconds, early, late))
    fits = None if pace.planned_steps is None else pace.planned_steps <= step
    return replace(result, step=step, step_range=(first, last), fits=fits)


def _seconds_to_fill(findings: Sequence[Finding], room: float) -> float | None:
    """Leaks grow for ever, and bounded growth until its ceiling."""
    spans = []
    for finding in findings:
        rate = finding.per_second or 0
        if finding.verdict == "leak":
            spans.append((math.inf, rate))
        elif finding.ceiling is not None:
            spans.append((max(finding.ceiling - (finding.size or 0), 0) / rate, rate))
    spans.sort()
    elapsed, total_rate = 0.0, sum(rate for _, rate in spans)
    for end, rate in spans:
        if total_rate * (end - elapsed) >= room:
            return elapsed + room / total_rate
        room -= total_rate * (end - elapsed)
        elapsed, total_rate = end, total_rate - rate
    return None
