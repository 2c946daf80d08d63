"""Fills the page's template. Jinja escapes everything that it is given."""

from __future__ import annotations

import linecache
from pathlib import Path

import jinja2

from leakwatch.outputs import text, units
from leakwatch.outputs.history import read_history
from leakwatch.outputs.html.charts import charts
from leakwatch.redaction import masked_source
from leakwatch.report import Report, Site

SOURCE_MARGIN = 3
MOST_PROCESSES = 200


def render(report: Report, folder: Path | None, whole_page: bool = True) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        report=report,
        whole_page=whole_page,
        groups=list(text.fold(report.findings).values()),
        processes=report.processes[:MOST_PROCESSES],
        charts=charts(report, read_history(folder)) if folder else [],
        source_lines=_source_lines,
        text=text,
        units=units,
    )


def _source_lines(site: Site) -> list[tuple[int, str]]:
    """The lines around a site if its file is still as it was, or else the one that was recorded."""
    if site.line is None or site.file is None or not site.source:
        return []
    numbers = range(max(site.line - SOURCE_MARGIN, 1), site.line + SOURCE_MARGIN + 1)
    lines = {
        n: linecache.getline(site.file, n)[:1000].rstrip()
        for n in numbers
        if Path(site.file).is_file()
    }
    blamed = lines.get(site.line, "").strip()
    if site.source in (blamed[:200], masked_source(blamed)[:200]):  # 0.1.0 stored it unmasked
        return [(n, masked_source(line)[:200]) for n, line in lines.items() if line]
    return [(site.line, masked_source(site.source))]
