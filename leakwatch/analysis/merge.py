"""The one merge: from the snapshots of a run's processes, ranks and programs to its report."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from leakwatch.analysis.forecast import Pace, forecast
from leakwatch.analysis.ignoring import is_ignored
from leakwatch.analysis.leaks.child_processes import merge_child_findings
from leakwatch.analysis.leaks.together import join_parts
from leakwatch.analysis.leaks.verdict import leak_that_filled, unless_rising
from leakwatch.analysis.usage.sharing import count_once
from leakwatch.report import (
    COUNTED_KINDS,
    WORST_FIRST,
    Finding,
    Forecast,
    Node,
    OutOfMemory,
    Peak,
    Process,
    Report,
    State,
    Usage,
    Verdict,
    worst,
)

# Each rank has such a limit to itself, so the others' growth does not count against it.
_LIMITS_OF_ONE_RUN = ("memory_limit", "ulimit")
_LIVELIEST_FIRST: tuple[State, ...] = ("running", "silent", "killed", "finished")

_Place = tuple[str | None, int]  # a node and a pid
_OfProcess = TypeVar("_OfProcess", Finding, OutOfMemory, Peak, Process, Usage)


def merge(
    snapshots: Sequence[Report],
    ignore: Sequence[str] = (),
    pace: Pace | None = None,
    earlier: Sequence[Finding] = (),
) -> Report:
    """Makes the run's report, in time linear in the number of processes.

    The first snapshot is the main process's. A snapshot whose `started` is set is the report of a
    whole run, such as a rank's, and has been merged once already. `earlier` are the findings of the
    last report.
    """
    snapshots = _each_process_once(snapshots)
    runs = [it for it in snapshots if it.started]
    everyone = [process for it in snapshots for process in it.processes]
    fresh = [each for snapshot in snapshots if not snapshot.started for each in snapshot.findings]
    found = merge_child_findings(fresh, everyone, earlier) + [f for it in runs for f in it.findings]
    findings: list[Finding] = []
    ignored = [finding for snapshot in snapshots for finding in snapshot.ignored]
    for finding in found:
        (ignored if is_ignored(finding, ignore) else findings).append(finding)
    verdicts: dict[_Place, list[Verdict]] = {(f.node, f.pid): ["stable"] for f in ignored}
    for finding in findings:
        verdicts.setdefault((finding.node, finding.pid), []).append(finding.verdict)
    processes = [_judged(process, verdicts) for process in everyone]
    found_worst = worst([_verdict_without_findings(processes), *(it.verdict for it in findings)])
    merged = Report(
        verdict=unless_rising(found_worst, any(it.alive and it.rising for it in processes)),
        findings=tuple(sorted(join_parts(findings), key=_worst_first)),
        processes=tuple(processes),
        ignored=tuple(ignored),
        nodes=_each_node_once(node for snapshot in snapshots for node in snapshot.nodes),
        state=_state(snapshots),
        step=pace.step if pace else snapshots[0].step,
        started=min((run.started or 0 for run in runs), default=None),
        updated=max((run.updated or 0 for run in runs), default=None),
        notes=tuple(dict.fromkeys(note for snapshot in snapshots for note in snapshot.notes)),
        peaks=tuple(peak for snapshot in snapshots for peak in snapshot.peaks),
        out_of_memory=_first_death(snapshots),
        # A launcher, or a shell script, starts before what it launches.
        command=min(runs, key=lambda run: run.started or 0).command if runs else None,
        python=next((run.python for run in runs if run.python), None),
        packages=tuple(dict.fromkeys(package for run in runs for package in run.packages)),
    )
    usage = count_once((each for snapshot in snapshots for each in snapshot.usage), merged.nodes)
    return replace(merged, forecast=_soonest(merged, snapshots, pace), usage=usage)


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


def highest_bytes(snapshot: Report) -> int:
    return max((each.bytes for each in snapshot.peaks if not each.device), default=0)


def _each_process_once(snapshots: Sequence[Report]) -> Sequence[Report]:
    """Where several snapshots list a process, keeps the best source: one that watches it from
    inside, then its own snapshot, then the one that has passed through the fewest collectors."""
    best: dict[object, tuple[bool, bool, int, int]] = {}
    for at, snapshot in enumerate(snapshots):
        collectors = 1 + sum(each.role == "main" for each in snapshot.processes[1:])
        for number, process in enumerate(snapshot.processes):
            claim = process.watched != "inside", number > 0, collectors, at
            best[_name(process)] = min(best.get(_name(process), claim), claim)
    kept = []
    for at, snapshot in enumerate(snapshots):
        lost = {(it.node, it.pid) for it in snapshot.processes if best[_name(it)][-1] != at}
        if not (lost and snapshot.started):
            kept.append(snapshot)
        elif (rest := _without(snapshot, lost)).processes:
            kept.append(rest)
    return kept


def _name(process: Process) -> object:
    return process.identity or (process.node, process.pid)


def _without(snapshot: Report, places: set[_Place]) -> Report:
    def others(items: Sequence[_OfProcess]) -> tuple[_OfProcess, ...]:
        return tuple(it for it in items if (it.node, it.pid) not in places)

    death = snapshot.out_of_memory
    return replace(
        snapshot,
        processes=others(snapshot.processes),
        findings=others(snapshot.findings),
        ignored=others(snapshot.ignored),
        peaks=others(snapshot.peaks),
        usage=others(snapshot.usage),
        forecast=None,
        out_of_memory=death if death and others([death]) else None,
    )


def _judged(process: Process, verdicts: dict[_Place, list[Verdict]]) -> Process:
    found = verdicts.get((process.node, process.pid))
    if not found:
        return process
    # Ignored growth comes and goes in the rate, and what is left of that says nothing.
    is_rising = "undecided" in found or (process.rising and "stable" not in found)
    judged = unless_rising(worst(found), is_rising)
    if (judged, is_rising) == (process.verdict, process.rising):
        return process
    return replace(process, verdict=judged, rising=is_rising)


def _verdict_without_findings(processes: Sequence[Process]) -> Verdict:
    """An undecided rank or a silent process makes the run undecided. An undecided helper does not."""
    ranks = [it.verdict for it in processes if it.role == "main" and it.rank is not None]
    is_any_silent = any(each.silent and each.alive for each in processes)
    return "undecided" if "undecided" in ranks or is_any_silent else processes[0].verdict


def _state(snapshots: Sequence[Report]) -> State:
    """A job is killed if a rank is, but not if one of a script's lesser programs is."""
    ranks = [it for it in snapshots if it.processes and it.processes[0].rank is not None]
    states = {it.state for it in snapshots} - {"killed"}
    states |= {it.state for it in ranks or snapshots[:1]}
    return min(states, key=_LIVELIEST_FIRST.index)


def _worst_first(finding: Finding) -> tuple[int, bool, float]:
    is_count = finding.kind in COUNTED_KINDS and not finding.bytes_per_second
    rate = finding.bytes_per_second or finding.per_second or 0
    return WORST_FIRST.index(finding.verdict), is_count, -rate


def _each_node_once(views: Iterable[Node]) -> tuple[Node, ...]:
    """Each with the tightest limit and the fullest store that any process saw."""
    by_name: dict[str | None, list[Node]] = {}
    for view in views:
        by_name.setdefault(view.name, []).append(view)
    return tuple(
        Node(
            name,
            min(
                (it.limit for it in seen if it.limit),
                key=lambda it: it.bytes - it.used_bytes,
                default=None,
            ),
            max(
                (it.object_store_bytes for it in seen if it.object_store_bytes is not None),
                default=None,
            ),
            next((it.host for it in seen if it.host), None),
        )
        for name, seen in by_name.items()
    )


def _first_death(snapshots: Sequence[Report]) -> OutOfMemory | None:
    """When one rank dies, the launcher ends the others, which then look as if they had run out too.
    So prefer a rank that raised an error, and then the largest, which is the one the kernel kills."""
    dead = [snapshot for snapshot in snapshots if snapshot.out_of_memory]
    first = min(dead, key=lambda it: (it.state == "killed", -highest_bytes(it)), default=None)
    return first.out_of_memory if first else None


def _soonest(merged: Report, snapshots: Sequence[Report], pace: Pace | None) -> Forecast | None:
    """All processes on a node grow towards its limit together."""
    own = [
        snapshot.forecast for snapshot in snapshots if snapshot.forecast and not snapshot.has_ended
    ]
    shared = _each_node_once(
        node
        for snapshot in snapshots
        for node in snapshot.nodes
        if node.limit
        and not (snapshot.started and node.limit.source.startswith(_LIMITS_OF_ONE_RUN))
    )
    pace = pace or Pace(merged.step, None, next((each.planned_steps for each in own), None))
    together = forecast([*merged.findings, *merged.ignored], merged.processes, shared, pace)
    return min(
        filter(None, [*own, together]),
        key=lambda each: math.inf if each.seconds is None else each.seconds,
        default=None,
    )
