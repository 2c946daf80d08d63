"""The chart of one GPU: the one that ran out or leaks, or else the fullest."""

from __future__ import annotations

from leakwatch.outputs import usage_text
from leakwatch.outputs.history import device_row
from leakwatch.outputs.html.charts import Chart, Mark, chart
from leakwatch.outputs.html.limits import limit_line
from leakwatch.outputs.html.series import Series
from leakwatch.outputs.html.total import at_step, forecast_range, seconds_at
from leakwatch.report import Report
from leakwatch.support import units


def is_about_a_device(report: Report) -> bool:
    """Whether the death or the first finding is on a GPU, whose chart then comes first."""
    answer = report.out_of_memory or next(iter(report.findings), None)
    return bool(answer and answer.device)


def device_chart(report: Report, series: Series) -> Chart | None:
    death, peak = report.out_of_memory, usage_text.leading_peak(report, "gpu")
    about = next((each for each in (death, *report.findings, peak) if each and each.device), None)
    if about is None or about.device is None:
        return None
    name = device_row(about.process, about.device)
    curve, marks = list(series.by_device.get(name, ())), []
    owners = (each for each in report.processes if (each.node, each.pid) == (about.node, about.pid))
    devices = (it for each in owners for it in each.devices)
    limits = (
        limit_line(it.limit_bytes, it.limit_source) for it in devices if it.name == about.device
    )
    limit = next(limits, None)
    if death and about is death:
        seconds, used = seconds_at(report, death.time) or 0, death.used or 0
        limit = limit_line(death.limit, death.limit_source)
        curve = [*(point for point in curve if point[0] < seconds), (seconds, used)]
        words = f"ran out{at_step(death.step)}, with {units.size(used)} in use"
        marks.append(Mark("death", words, seconds, used))
    elif peak and (peak.node, peak.pid, peak.device) == (about.node, about.pid, about.device):
        words = f"peak: {units.size(peak.bytes)}{at_step(peak.step)}"
        marks.append(Mark("peak", words, seconds_at(report, peak.time) or 0, peak.bytes))
    if not curve:
        return None
    return chart(
        f"Allocated on {name}",
        {about.device: curve},
        limit=limit,
        forecast=() if death else forecast_range(report, curve[-1][0], about.device),
        marks=marks,
        note="The curve is mostly read between steps, when the least is in use.",
    )
