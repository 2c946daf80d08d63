"""The two or three words that head a report, on the page and in Markdown."""

from __future__ import annotations

from leakwatch.outputs import text
from leakwatch.report import Report

_VERDICTS = {
    "leak": "Leak",
    "bounded": "Bounded growth",
    "stable": "Stable",
    "undecided": "Undecided",
}
_DEATHS = {
    "gpu": "Out of GPU memory",
    "shared_memory": "Out of shared memory",
    "descriptors": "Out of descriptors",
    "mappings": "Out of mappings",
}


def headline_of(report: Report) -> tuple[str, str]:
    """The header's style and its words. A run that died is never shown as healthy."""
    if report.out_of_memory:
        return "death", _DEATHS.get(report.out_of_memory.resource, "Out of memory")
    if report.state == "killed" and report.verdict != "leak":
        return "killed", "Killed"
    if text.is_suspicion(report.findings):
        return "suspected", "Suspected leak"
    return report.verdict, _VERDICTS[report.verdict]
