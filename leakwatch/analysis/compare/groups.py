"""Matches the processes of two runs by what they do, since their pids and hosts differ.

Workers that are alike form one group, as chance decides which of them gets the largest sample.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leakwatch.report import Finding, Peak, Process, Report, Usage

# The roles that multiprocessing's workers have. Those of the last two may be replaced each epoch.
ENV_WORKER, LOADER_WORKER, WORKER = "env worker", "loader worker", "worker"
# A worker of multiprocessing's has one of these names, depending on how and when it was seen.
_WORKERS_COMMAND = re.compile(r"\w*(Process|Worker)-[\d:]+|multiprocessing\.spawn|python[\d.]*")


@dataclass(frozen=True)
class Member:
    """All that a report has of one process."""

    process: Process
    peak: Peak | None
    devices: Sequence[Peak]
    usage: Usage | None
    findings: Sequence[Finding]

    @property
    def inherited_bytes(self) -> int:
        return self.peak.bytes - self.peak.own_bytes if self.peak else 0


class Key(NamedTuple):
    rank: int | None
    role: str
    command: str


@dataclass(frozen=True)
class Group:
    key: Key
    members: Sequence[Member]

    @property
    def name(self) -> str:
        rank, role, _ = self.key
        if role != WORKER and len(names := {it.process.name for it in self.members}) == 1:
            return re.sub(rf"{re.escape(role)} \d+", role, names.pop())
        return role if rank is None else f"rank {rank} {role}"

    @property
    def highest_bytes(self) -> int:
        return max((it.peak.own_bytes for it in self.members if it.peak), default=0)


Pair = tuple[Group | None, Group | None]


def groups_of(report: Report) -> list[Group]:
    parts: dict[object, list[Peak | Finding]] = defaultdict(list)
    items: list[Peak | Finding] = [*report.peaks, *report.usage, *report.findings]
    for item in items:
        parts[item.node, item.pid].append(item)
    grouped: dict[Key, list[Member]] = defaultdict(list)
    for process in report.processes:
        own = parts[process.node, process.pid]
        peaks = [it for it in own if type(it) is Peak]
        member = Member(
            process,
            next((it for it in peaks if not it.device), None),
            [it for it in peaks if it.device],
            next((it for it in own if isinstance(it, Usage) and not it.device), None),
            [it for it in own if isinstance(it, Finding)],
        )
        grouped[_key(member)].append(member)
    return [Group(key, members) for key, members in grouped.items()]


def _key(member: Member) -> Key:
    rank, role, command = member.process.rank, member.process.role, member.process.command or ""
    if role == "other" and (member.inherited_bytes or _WORKERS_COMMAND.fullmatch(command)):
        return Key(rank, WORKER, "")
    return Key(rank, role, command if role in ("main", "other") else "")


def pair_groups(before: Sequence[Group], after: Sequence[Group]) -> list[Pair]:
    """Programs whose names differ are taken to have been renamed, and are paired by their sizes."""
    olds, keys = {group.key: group for group in before}, {group.key for group in after}
    left: dict[object, list[Group]] = defaultdict(list)
    for group in sorted(before, key=lambda it: it.highest_bytes):
        if group.key not in keys:
            left[group.key[:2]].append(group)
    for group in sorted(after, key=lambda it: -it.highest_bytes):
        if group.key not in olds and left[group.key[:2]]:
            olds[group.key] = left[group.key[:2]].pop()
    pairs: list[Pair] = [(olds.get(group.key), group) for group in after]
    return pairs + [(group, None) for groups in left.values() for group in groups]
