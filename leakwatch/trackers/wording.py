"""What a tracker is told of a report."""

from __future__ import annotations

from collections.abc import Iterator

from leakwatch.outputs import text
from leakwatch.report import Finding, Report
from leakwatch.trackers.client import Diagnosis


def diagnosis_of(report: Report, status: int | None = None) -> Diagnosis:
    # It may be the last that a tracker's run gets, and be read long afterwards.
    heading = text.circumstances(report, status).replace("running for", "watched for")
    words = f"leakwatch: {heading}\n{text.diagnosis(report)}\n"
    verdict = "out_of_memory" if report.out_of_memory else report.verdict
    return Diagnosis(verdict, words.encode(errors="backslashreplace").decode())


def trouble_in(report: Report) -> str:
    """In a few words, which are empty for a healthy run. A run whose tracker has last heard of other
    trouble is worth a process that tells it."""
    leaks = len(_leaks(report))
    found = {
        f"leaks: {leaks}": leaks,
        "out of memory": report.out_of_memory,
        "killed": report.state == "killed",
    }
    return ", ".join(words for words, is_so in found.items() if is_so)


def news_in(report: Report) -> object:
    """The diagnosis is sent again when this changes."""
    states = [(it.key, it.verdict, it.confidence, it.active, it.holder) for it in report.findings]
    return report.verdict, states, report.out_of_memory


def _leaks(report: Report) -> dict[object, list[Finding]]:
    return text.fold(each for each in report.findings if each.verdict == "leak")


class Alerts:
    """One for each leak, although it spreads to other processes or is explained better later."""

    def __init__(self) -> None:
        self._told: set[object] = set()
        self._count = 0

    def new_in(self, report: Report) -> Iterator[tuple[str, str]]:
        """Titles and texts. W&B drops an alert whose title it has just seen, so they are numbered."""
        for key, group in _leaks(report).items():
            names = {key, *(each.key for each in group)}
            is_new = self._told.isdisjoint(names)
            self._told |= names
            if is_new:
                self._count += 1
                number = f" ({self._count})" * (self._count > 1)
                words = text.message(group, report.forecast, report.processes)
                yield f"leakwatch found a leak{number}", words
