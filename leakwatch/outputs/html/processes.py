"""The table of processes: those that something is wrong with, and then the largest."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from leakwatch.model.readings import MIB
from leakwatch.outputs import text
from leakwatch.report import Finding, Peak, Process, Report

MOST_ROWS = 24


@dataclass(frozen=True)
class Row:
    process: Process
    verdict: str
    finding: Finding | None  # the one behind its verdict
    peak: Peak | None

    @property
    def why_undecided(self) -> str:
        """The closing line that this process would get alone, if its memory has risen."""
        process = self.process
        has_risen = process.rising or (process.gained_bytes or 0) >= MIB
        if not (process.alive and self.verdict == "undecided" and has_risen):
            return ""
        return text.leak_summary(Report(processes=(process,))).removeprefix("undecided: ")


def process_rows(report: Report) -> tuple[list[Row], Counter[str]]:
    """With how many processes of each verdict get no row. A pid is unique only on its node."""
    findings: dict[tuple[str | None, int], list[Finding]] = {}
    for finding in text.surest_first(report.findings):
        findings.setdefault((finding.node, finding.pid), []).append(finding)
    order = {key: number for number, key in enumerate(findings)}
    if death := report.out_of_memory:
        order[death.node, death.pid] = -1
    peaks = {(each.node, each.pid): each for each in report.peaks if each.resource == "memory"}

    def priority(process: Process) -> tuple[int, bool, bool, int]:
        size = process.vitals.own_bytes if process.vitals else 0
        is_main = process is report.processes[0]
        place = order.get((process.node, process.pid), len(order))
        return place, not is_main, not (process.alive and process.rising), -size

    rows = []
    for process in sorted(report.processes, key=priority):
        own = findings.get(key := (process.node, process.pid), [])
        verdict = "suspected leak" if text.is_suspicion(own) else process.verdict
        leading = next((each for each in own if each.verdict == process.verdict), None)
        rows.append(Row(process, verdict, leading, peaks.get(key)))
    return rows[:MOST_ROWS], Counter(row.verdict for row in rows[MOST_ROWS:])
