"""From the reports of a job's ranks and programs, each with a watch of its own, to one report."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from leakwatch.analysis.forecast import Pace, forecast
from leakwatch.analysis.merge import each_node_once, relabel, worst_first
from leakwatch.report import Finding, Forecast, OutOfMemory, Peak, Process, Report, worst

# Each rank has such a limit to itself, so the others' growth does not count against it.
_LIMITS_OF_ONE_RANK = ("memory_limit", "ulimit")

_Place = tuple[str | None, int]  # a node or host, and a pid
_Placed = TypeVar("_Placed", Finding, Forecast, OutOfMemory, Peak, Process)


def with_ranks(parts: Sequence[Report], rank: int | None, node: str | None) -> list[Report]:
    """The main process and its descendants, parents first. One that knows of no rank has `rank`."""
    seen, labelled = {rank}, []
    for part in parts:
        process = part.processes[0]
        own = rank if process.rank is None else process.rank
        if own not in seen and process.role == "other":
            seen.add(own)
            part = relabel(part, rank=own, node=node, role="main", command=None)
        elif (own, node) != (process.rank, process.node):
            part = relabel(part, rank=own, node=node)
        labelled.append(part)
    return labelled


def largest_first(parts: Sequence[Report], command_pid: int) -> list[Report]:
    """Where no process is the main one, the largest stands for the run."""
    unseen = Report(processes=(Process(command_pid, "other", watched="outside"),))
    largest = max(parts, key=_highest_bytes, default=unseen)
    return [largest, *(each for each in parts if each is not largest)]


def ranks_in(report: Report) -> set[int]:
    return {each.rank for each in report.processes if each.rank is not None}


def merge_job(parts: Sequence[Report], rest: Report | None = None) -> Report:
    """Takes time linear in the processes.

    `rest` is the launcher's report, or an earlier one of the whole job. It gives way wherever a
    part has the same process.
    """
    parts = sorted(parts, key=_most_important_first)
    first, hosts = parts[0], _host_names(parts)
    everything = [*parts, rest] if rest else parts
    if rest:
        hosts.append(_host_of(rest))
    everything, hosts = _each_process_once(everything, hosts, len(parts))
    had_several = rest and any(each.name and each.name == each.host for each in rest.nodes)
    if len(set(hosts)) > 1 or had_several:
        everything = list(map(_on_host, everything, hosts))
    # A rank may be started by a launcher that counts the steps, and is itself rank 0.
    everything.sort(key=lambda part: _or_last(part.processes[0].rank))

    findings = sorted((each for part in everything for each in part.findings), key=worst_first)
    ranks = [part for part in parts if part.processes[0].rank is not None] or [first]
    is_decided = all(part.verdict != "undecided" for part in ranks)
    states = {part.state for part in ranks} | {part.state for part in everything} - {"killed"}
    merged = Report(
        verdict=worst(["stable" if is_decided else "undecided", *(it.verdict for it in findings)]),
        findings=tuple(findings),
        processes=tuple(each for part in everything for each in part.processes),
        ignored=tuple(each for part in everything for each in part.ignored),
        nodes=each_node_once(each for part in everything for each in part.nodes),
        state=next(each for each in ("running", "killed", "finished") if each in states),
        step=first.step,
        started=min(part.started or math.inf for part in (*parts, rest or first)),
        updated=max(part.updated or 0 for part in (*parts, rest or first)),
        notes=tuple(dict.fromkeys(note for part in everything for note in part.notes)),
        peaks=tuple(each for part in everything for each in part.peaks),
        out_of_memory=_first_death(everything),
    )
    return replace(merged, forecast=_soonest(merged, everything))


def _or_last(rank: int | None) -> float:
    return math.inf if rank is None else rank


def _highest_bytes(part: Report) -> int:
    return max((each.bytes for each in part.peaks if not each.device), default=0)


def _most_important_first(part: Report) -> tuple[float, bool, int]:
    """Of a shell script's programs, the one that trains stands for the job."""
    return _or_last(part.processes[0].rank), not part.step, -_highest_bytes(part)


def _host_of(part: Report) -> str | None:
    return part.nodes[0].host if part.nodes else None


def _host_names(parts: Sequence[Report]) -> list[str | None]:
    """Containers may share a host's name. Where they have the same pid too, they are numbered."""
    seen: Counter[_Place] = Counter()
    names = []
    for part in parts:
        place = _host_of(part), part.processes[0].pid
        seen[place] += 1
        names.append(place[0] if seen[place] == 1 else f"{place[0]} #{seen[place]}")
    return names


def _each_process_once(
    parts: Sequence[Report], hosts: Sequence[str | None], count: int
) -> tuple[list[Report], list[str | None]]:
    """The first `count` parts speak for their own processes, which a parent may have seen too."""
    own: dict[_Place, set[_Place]] = {}
    for part, host in zip(parts[:count], hosts, strict=False):
        places = [(each.node or host, each.pid) for each in part.processes]
        own[places[0]] = set(places)
    kept, kept_hosts = [], []
    for at, (part, host) in enumerate(zip(parts, hosts, strict=True)):
        seen = ((each.node or host, each.pid) for each in part.processes[at < count :])
        theirs = {place for main in seen for place in own.get(main, ())}
        part = _without(part, host, theirs) if theirs else part
        if part.processes:
            kept.append(part)
            kept_hosts.append(host)
    return kept, kept_hosts


def _without(part: Report, host: str | None, places: Collection[_Place]) -> Report:
    def others(items: Sequence[_Placed]) -> tuple[_Placed, ...]:
        return tuple(it for it in items if (it.node or host, getattr(it, "pid", 0)) not in places)

    death = part.out_of_memory
    return replace(
        part,
        processes=others(part.processes),
        findings=others(part.findings),
        ignored=others(part.ignored),
        peaks=others(part.peaks),
        forecast=None,
        out_of_memory=death if death and others([death]) else None,
    )


def _on_host(part: Report, host: str | None) -> Report:
    """What has no node is given its host's name for one."""

    def placed(item: _Placed) -> _Placed:
        return item if item.node else replace(item, node=host)

    return replace(
        part,
        processes=tuple(map(placed, part.processes)),
        findings=tuple(map(placed, part.findings)),
        ignored=tuple(map(placed, part.ignored)),
        peaks=tuple(map(placed, part.peaks)),
        nodes=tuple(replace(each, name=each.name or host) for each in part.nodes),
        forecast=part.forecast and placed(part.forecast),
        out_of_memory=part.out_of_memory and placed(part.out_of_memory),
    )


def _first_death(parts: Sequence[Report]) -> OutOfMemory | None:
    """When one rank dies, the launcher ends the others, which were just as near their host's limit.
    An error is surer than a kill, and it is the largest process that the kernel kills."""
    dead = [part for part in parts if part.out_of_memory]
    first = min(dead, key=lambda it: (it.state == "killed", -_highest_bytes(it)), default=None)
    return first.out_of_memory if first else None


def _soonest(merged: Report, parts: Sequence[Report]) -> Forecast | None:
    """All ranks on a host grow towards its limit together."""
    own = [part.forecast for part in parts if part.forecast]
    shared = [
        node
        for node in merged.nodes
        if node.limit and not node.limit.source.startswith(_LIMITS_OF_ONE_RANK)
    ]
    pace = Pace(merged.step, None, next((each.planned_steps for each in own), None))
    together = forecast([*merged.findings, *merged.ignored], merged.processes, shared, pace)
    return min(
        filter(None, [*own, together]),
        key=lambda each: math.inf if each.seconds is None else each.seconds,
        default=None,
    )
