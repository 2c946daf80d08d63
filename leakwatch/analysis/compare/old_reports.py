"""Brings two reports down to what both of them have, since earlier releases stored less."""

from __future__ import annotations

from dataclasses import replace

from leakwatch.report import Peak, Process, Report

NO_PEAKS = (
    "A report from an earlier release of leakwatch has no peaks, so each process's {figure} stands "
    "in for its peak in both runs, and no line can be named."
)
NO_BREAKDOWN = (
    "A report from an earlier release of leakwatch does not say what its peaks were made of. So "
    "mapped files and inherited pages count too, the whole job is left out, lines are named only "
    "for peaks that stood out in both runs, and the level is that of the last reading."
)


def on_equal_terms(before: Report, after: Report) -> tuple[Report, Report, tuple[str, ...]]:
    """The two reports, and a note if either has lost anything."""
    reports = before, after
    if all(any(peak.breakdown for peak in it.peaks) for it in reports):
        return before, after, ()
    if all(it.peaks for it in reports):
        old, new = (
            _with(it, [replace(peak, breakdown=None) for peak in it.peaks]) for it in reports
        )
        return old, new, (NO_BREAKDOWN,)
    vitals = [each.vitals for it in reports for each in it.processes if each.vitals]
    has_marks = all(it.high_water_bytes for it in vitals)
    old, new = (
        _with(it, [peak for each in it.processes for peak in _peaks_of(each, has_marks)])
        for it in reports
    )
    return old, new, (NO_PEAKS.format(figure="highest RSS" if has_marks else "last RSS"),)


def _with(report: Report, peaks: list[Peak]) -> Report:
    processes = (
        replace(it, level_bytes=it.vitals.anonymous_bytes if it.vitals else None)
        for it in report.processes
    )
    return replace(report, peaks=tuple(peaks), processes=tuple(processes))


def _peaks_of(process: Process, has_marks: bool) -> list[Peak]:
    if (vitals := process.vitals) is None:
        return []
    size = (has_marks and vitals.high_water_bytes) or vitals.rss_bytes
    host = Peak(pid=process.pid, process=process.name, node=process.node, bytes=size)
    on_gpus = vitals.gpu_allocated_bytes
    return (
        [host, replace(host, resource="gpu", device="all GPUs", bytes=on_gpus)]
        if on_gpus
        else [host]
    )
