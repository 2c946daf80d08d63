"""From the reports of single processes to the report of a run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from leakwatch.analysis.forecast import Pace, forecast
from leakwatch.analysis.leaks.child_processes import merge_child_findings
from leakwatch.analysis.leaks.verdict import leak_that_filled
from leakwatch.report import (
    COUNTED_KINDS,
    WORST_FIRST,
    Finding,
    Node,
    OutOfMemory,
    Peak,
    Process,
    Report,
    Verdict,
    worst,
)

_Place = tuple[str | None, int]


def relabel(part: Report, **labels: object) -> Report:
    """The report with its first process under another role, index, rank or node."""
    process = replace(part.processes[0], **labels)  # type: ignore[arg-type]
    findings = tuple(
        replace(finding, pid=process.pid, process=process.name, node=process.node)
        if finding.pid in (0, process.pid)
        else finding
        for finding in part.findings
    )
    peaks = tuple(_of(process, peak) if peak.pid == process.pid else peak for peak in part.peaks)
    death = part.out_of_memory
    if death and death.pid == process.pid:
        death = replace(death, process=process.name, node=process.node)
    processes = (process, *part.processes[1:])
    return replace(part, processes=processes, findings=findings, peaks=peaks, out_of_memory=death)


def _of(process: Process, peak: Peak) -> Peak:
    uses = tuple(replace(use, processes=(process.name,)) for use in peak.uses)
    return replace(peak, process=process.name, node=process.node, uses=uses)


def ended(part: Report) -> Report:
    """What is kept of a process that has gone."""
    return replace(
        part,
        processes=tuple(replace(process, alive=False) for process in part.processes),
        findings=tuple(replace(finding, active=False) for finding in part.findings),
        nodes=(),
    )


def merge(
    parts: Sequence[Report],
    ignore: Sequence[str] = (),
    pace: Pace | None = None,
    earlier: Sequence[Finding] = (),
) -> Report:
    """The first part is the main process's, and `earlier` is from the last report. Takes time linear in the parts."""
    findings: list[Finding] = []
    ignored = [finding for part in parts for finding in part.ignored]
    everyone = [process for part in parts for process in part.processes]
    for finding in merge_child_findings(
        [each for part in parts for each in part.findings], everyone, earlier
    ):
        (ignored if is_ignored(finding, ignore) else findings).append(finding)
    verdicts: dict[_Place, list[Verdict]] = {(f.node, f.pid): ["stable"] for f in ignored}
    for finding in findings:
        verdicts.setdefault((finding.node, finding.pid), []).append(finding.verdict)
    processes = [_judged(process, verdicts) for process in everyone]
    nodes = each_node_once(node for part in parts for node in part.nodes)
    # A helper that has not been judged yet says nothing about the run; nor does a stable one.
    mains = [each.verdict for each in processes[1:] if each.role == "main"]  # of other ranks
    own = "undecided" if "undecided" in mains else processes[0].verdict
    verdict = worst([own, *(finding.verdict for finding in findings)])
    return Report(
        verdict=verdict,
        findings=tuple(sorted(findings, key=worst_first)),
        processes=tuple(processes),
        forecast=forecast(findings + ignored, processes, nodes, pace or Pace()),
        ignored=tuple(ignored),
        nodes=nodes,
        step=pace.step if pace else None,
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        peaks=tuple(peak for part in parts for peak in part.peaks),
        out_of_memory=next((part.out_of_memory for part in parts if part.out_of_memory), None),
    )


def with_death(report: Report, found: OutOfMemory | None, ignore: Sequence[str]) -> Report:
    """With the post-mortem, and the leak that it shows if there is no finding for that yet."""
    report, leak = replace(report, out_of_memory=found), found and leak_that_filled(found)
    known = (*report.findings, *report.ignored)
    if not leak or any(
        (it.pid, it.device, it.verdict) == (leak.pid, leak.device, "leak") for it in known
    ):
        return report
    if is_ignored(leak, ignore):
        return replace(report, ignored=(leak, *report.ignored))
    processes = tuple(
        _judged(each, {(leak.node, leak.pid): [leak.verdict]}) for each in report.processes
    )
    return replace(
        report, verdict=leak.verdict, findings=(leak, *report.findings), processes=processes
    )


def _judged(process: Process, verdicts: dict[_Place, list[Verdict]]) -> Process:
    found = verdicts.get((process.node, process.pid))
    if not found or worst(found) == process.verdict:
        return process
    return replace(process, verdict=worst(found))


def worst_first(finding: Finding) -> tuple[int, bool, float]:
    is_count = finding.kind in COUNTED_KINDS and not finding.bytes_per_second
    rate = finding.bytes_per_second or finding.per_second or 0
    return WORST_FIRST.index(finding.verdict), is_count, -rate


def each_node_once(views: Iterable[Node]) -> tuple[Node, ...]:
    """Each with the tightest limit and the fullest store that any process saw."""
    nodes: dict[str | None, Node] = {}
    for view in views:
        known = nodes.setdefault(view.name, view)
        if known is not view:
            limits = [limit for limit in (known.limit, view.limit) if limit]
            stores = [
                n for n in (known.object_store_bytes, view.object_store_bytes) if n is not None
            ]
            nodes[view.name] = Node(
                view.name,
                min(limits, key=lambda limit: limit.bytes - limit.used_bytes, default=None),
                max(stores, default=None),
                known.host or view.host,
            )
    return tuple(nodes.values())


def is_ignored(finding: Finding, patterns: Sequence[str]) -> bool:
    if not patterns:
        return False
    texts = [finding.holder]
    allocating = (site for site in finding.sites if site.action == "allocates")
    for site in (*finding.sites[:1], *islice(allocating, 1)):
        texts += [f"{site.file}:{site.line}", f"{site.file}:{site.function}", site.native]
    return any(_compiled(pattern).search(text) for pattern in patterns for text in texts if text)


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> re.Pattern[str]:
    """`*` and `?` are the only wildcards, since holders contain brackets. Names match whole."""
    body = re.escape(pattern.replace('"', "'")).replace(r"\*", ".*").replace(r"\?", ".")
    before = r"(?<!\w)" if re.match(r"\w", pattern) else ""
    after = r"(?!\w)" if re.search(r"\w$", pattern) else ""
    return re.compile(before + body + after)
