"""A snapshot is the report of one process, or of a whole run below this one, with that process first.

These functions name a snapshot's process, and say what is left of it once it is silent or has ended.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from leakwatch.model.readings import MIB
from leakwatch.report import Finding, Forecast, OutOfMemory, Peak, Process, Report, Usage

MOST_WITH_FINDINGS = 64
MOST_WITHOUT = 32
# Workers that do the same work differ by less than this.
ALIKE_BYTES = 4 * MIB

_OnNode = TypeVar("_OnNode", Finding, Forecast, OutOfMemory, Peak, Process, Usage)
_OfProcess = TypeVar("_OfProcess", Finding, OutOfMemory)
_WithUses = TypeVar("_WithUses", Peak, Usage)


def relabel(snapshot: Report, **labels: object) -> Report:
    """Sets fields of the snapshot's own process, such as its role, and renames that process throughout."""
    process = replace(snapshot.processes[0], **labels)  # type: ignore[arg-type]

    def renamed(item: _OfProcess) -> _OfProcess:
        if item.pid not in (0, process.pid):
            return item
        return replace(item, pid=process.pid, process=process.name, node=process.node)

    def with_uses_renamed(peak: _WithUses) -> _WithUses:
        if peak.pid not in (0, process.pid):
            return peak
        uses = tuple(replace(use, processes=(process.name,)) for use in peak.uses)
        return replace(peak, uses=uses, pid=process.pid, process=process.name, node=process.node)

    return replace(
        snapshot,
        processes=(process, *snapshot.processes[1:]),
        findings=tuple(map(renamed, snapshot.findings)),
        ignored=tuple(map(renamed, snapshot.ignored)),
        peaks=tuple(map(with_uses_renamed, snapshot.peaks)),
        out_of_memory=snapshot.out_of_memory and renamed(snapshot.out_of_memory),
        usage=tuple(map(with_uses_renamed, snapshot.usage)),
    )


def on_node(snapshot: Report, node: str | None) -> Report:
    """Sets the node of everything in the snapshot that has none yet."""

    def placed(item: _OnNode) -> _OnNode:
        return item if item.node else replace(item, node=node)

    if node is None:
        return snapshot
    return replace(
        snapshot,
        processes=tuple(map(placed, snapshot.processes)),
        findings=tuple(map(placed, snapshot.findings)),
        ignored=tuple(map(placed, snapshot.ignored)),
        peaks=tuple(map(placed, snapshot.peaks)),
        nodes=tuple(replace(each, name=each.name or node) for each in snapshot.nodes),
        forecast=snapshot.forecast and placed(snapshot.forecast),
        out_of_memory=snapshot.out_of_memory and placed(snapshot.out_of_memory),
        usage=tuple(map(placed, snapshot.usage)),
    )


def without_all_clear(snapshot: Report) -> Report:
    """Turns `stable` into `undecided`, since nothing is known of the time after this snapshot."""
    if snapshot.processes[0].verdict == "stable":
        snapshot = relabel(snapshot, verdict="undecided", rules_out_per_second=None)
    return replace(snapshot, verdict="undecided") if snapshot.verdict == "stable" else snapshot


def fallen_silent(snapshot: Report) -> Report:
    """Its process lives, but its watch has stopped reporting."""
    return replace(relabel(without_all_clear(snapshot), silent=True), state="silent")


def ended(snapshot: Report) -> Report:
    return replace(
        snapshot,
        processes=tuple(replace(each, alive=False) for each in snapshot.processes),
        findings=tuple(replace(each, active=False) for each in snapshot.findings),
    )


def _own_peak(snapshot: Report) -> int:
    return max((each.own_bytes for each in snapshot.peaks if not each.device), default=0)


class Departed:
    """The last snapshots of processes that have ended. Only the latest of each name is kept, so that
    workers that are replaced each epoch do not pile up, unless an earlier one had a higher peak."""

    def __init__(self) -> None:
        self._with_findings: dict[object, Report] = {}
        self._without: dict[object, Report] = {}

    def add(self, snapshot: Report) -> None:
        places = tuple(each.place for each in snapshot.findings)
        kept, most = (
            (self._with_findings, MOST_WITH_FINDINGS) if places else (self._without, MOST_WITHOUT)
        )
        key = (snapshot.processes[0].name, places)
        earlier = kept.pop(key, None)
        has_news = places or snapshot.out_of_memory
        if earlier and not has_news and _own_peak(earlier) > _own_peak(snapshot) + ALIKE_BYTES:
            snapshot = earlier
        hosts = tuple(replace(each, limit=None, object_store_bytes=None) for each in snapshot.nodes)
        kept[key] = replace(
            ended(snapshot), state="finished", nodes=hosts if snapshot.started else ()
        )
        if len(kept) > most:
            del kept[next(iter(kept))]

    @property
    def snapshots(self) -> list[Report]:
        return [*self._with_findings.values(), *self._without.values()]
