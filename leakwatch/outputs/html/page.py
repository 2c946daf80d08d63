"""Fills the page's template. Jinja escapes everything that it is given."""

from __future__ import annotations

import linecache
import re
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from leakwatch.outputs import room_text, text, usage_text
from leakwatch.outputs.headline import headline_of
from leakwatch.outputs.history import HISTORY, read_history
from leakwatch.outputs.html.bar import Bar, death_bar, device_peak_bar, host_peak_bar, usage_bars
from leakwatch.outputs.html.charts import Chart, chart
from leakwatch.outputs.html.device import DeviceCharts, is_about_a_device
from leakwatch.outputs.html.finding import leading_and_other_sites
from leakwatch.outputs.html.picture import picture
from leakwatch.outputs.html.processes import process_rows
from leakwatch.outputs.html.series import Series, read_series
from leakwatch.outputs.html.total import forecast_chart, total_chart
from leakwatch.outputs.phrases import node_name, place, short_path, what_was_run
from leakwatch.report import Report, Site
from leakwatch.support import units
from leakwatch.support.masking import masked_lines, masked_source

SOURCE_MARGIN = 3
MOST_LISTED = 10  # of findings, and of notes
MOST_CURVES = 8


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["with_code"] = _with_code
    helpers = (
        text.keeping_rows, leading_and_other_sites, masked_source, node_name, picture, place,
        process_rows, short_path, source_lines, what_was_run,
    )  # fmt: skip
    environment.globals.update({each.__name__: each for each in helpers})
    environment.globals.update(text=text, room_text=room_text, usage_text=usage_text, units=units)
    return environment.get_template("page.html")


def render(report: Report, folder: Path | None, whole_page: bool = True) -> str:
    # The findings that the headline speaks of come first.
    findings = sorted(
        text.surest_first(report.findings), key=lambda it: it.verdict != report.verdict
    )
    growing = [finding.process for finding in findings]
    focus = [*growing, *(process.name for process in report.processes), ""][0]
    unreadable: list[int] = []
    series = read_series(read_history(folder, unreadable.append) if folder else (), focus)
    style, headline = headline_of(report)
    leading, later = _pictures(report, series)
    if folder and not series.total:
        series = _series_of_rank(report, folder, focus)
    ignored = (
        f"Ignored: {text.rate(group)} in {group[0].holder or group[0].process}"
        for group in text.fold(report.ignored).values()
    )
    return _template().render(
        report=report,
        whole_page=whole_page,
        groups=list(text.fold(findings).values()),
        notes=[*report.notes, *ignored, *_history_notes(unreadable)],
        most_listed=MOST_LISTED,
        style=style,
        headline=headline,
        leading=leading,
        later=[
            *(() if report.out_of_memory else usage_bars(report)),
            *later,
            *_breakdowns(series, growing, focus),
        ],
    )


def _pictures(report: Report, series: Series) -> tuple[list[Chart | Bar], list[Chart | Bar]]:
    """Those that go before the findings, and those that go after them."""
    device, at_death = DeviceCharts(report), death_bar(report.out_of_memory)
    run, step = device.through_run(series), device.through_step()
    total = total_chart(report, series)
    on_device = None if at_death else device_peak_bar(report, device.peak, device.limit)
    on_host = None if at_death else host_peak_bar(report)
    leading: tuple[Chart | Bar | None, ...]
    later: tuple[Chart | Bar | None, ...]
    if not is_about_a_device(report):
        leading, later = (total, at_death, on_host), (run, on_device, step)
    elif report.findings or at_death:
        leading, later = (run, at_death), (on_device, step, total)
    else:
        leading, later = (run, on_device, step), (total, on_host)
    return list(filter(None, leading)), list(filter(None, (*later, forecast_chart(report, series))))


def _history_notes(unreadable: list[int]) -> list[str]:
    if not unreadable:
        return []
    more = f" and {len(unreadable) - 1:,} more" if unreadable[1:] else ""
    return [
        f"The charts leave out line {unreadable[0]}{more} of {HISTORY}, which could not be read. "
        "That file should have its header, and then one JSON record a line."
    ]


def _with_code(sentence: str) -> Markup:
    """What stands between backticks is shown as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))


def _series_of_rank(report: Report, folder: Path, name: str) -> Series:
    """The report of all ranks has no history of its own, so that of one process's rank is drawn."""
    rank = next((each.rank for each in report.processes if each.name == name), None)
    return read_series(read_history(folder / f"rank-{rank}"), name)


def _breakdowns(series: Series, growing: list[str], focus: str) -> list[Chart]:
    if len(series.total) < 2 or not series.total[-1][0]:
        return []
    curves = series.by_process
    names = sorted(curves, key=lambda name: (name not in growing, -curves[name][-1][1]))
    made = []
    if len(names) > 1:
        made.append(
            chart("Memory by process", {name: curves[name] for name in names[:MOST_CURVES]})
        )
    if series.by_kind:
        made.append(chart(f"Memory by kind, in {focus}", series.by_kind))
    if len(series.by_device) > 1:
        made.append(
            chart("Allocated on each GPU", dict(list(series.by_device.items())[:MOST_CURVES]))
        )
    return made


def source_lines(site: Site) -> list[tuple[int, str]]:
    """The lines around a site if its file is still as it was, or else the one that was recorded."""
    if site.line is None or site.file is None or not site.source:
        return []
    lines = linecache.getlines(site.file) if Path(site.file).is_file() else []
    first = max(site.line - SOURCE_MARGIN, 1)
    shown = dict(enumerate(masked_lines(lines, first, site.line + SOURCE_MARGIN), first))
    if site.line in shown:
        forms = shown[site.line], lines[site.line - 1]  # 0.1.0 stored it unmasked
        if site.source in (each.strip()[:200] for each in forms):
            return [(n, line.rstrip()[:200]) for n, line in shown.items() if line.strip()]
    return [(site.line, masked_source(site.source))]
