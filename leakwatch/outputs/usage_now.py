"""What takes a run's memory now: as text, as JSON, and as `watch.usage()` gives it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from leakwatch.outputs.phrases import first_few, indented, node_name, plain
from leakwatch.outputs.usage_text import LEAST_SHOWN, use_rows
from leakwatch.report import FORMAT, Report, Usage
from leakwatch.support import units

# The text has a table for this many processes, and one line for the others. JSON has them all.
MOST_TABLES = 12
# So has a process with less than this share of the run's memory.
LEAST_SHARE = 2 * LEAST_SHOWN
MOST_USES = 12
# An account that is older than this, by the report's time, says so.
FRESH_SECONDS = 30.0


@dataclass(frozen=True)
class RunAccounts:
    """A sequence of `Usage`, with one for each process and each GPU. It prints as `leakwatch top` does."""

    format: int = FORMAT
    usage: tuple[Usage, ...] = ()

    @classmethod
    def of(cls, report: Report) -> RunAccounts:
        """Of a live run, only the processes that still live."""
        gone = {(it.node, it.pid) for it in report.processes if not (it.alive or report.has_ended)}
        return cls(usage=tuple(it for it in report.usage if (it.node, it.pid) not in gone))

    def __iter__(self) -> Iterator[Usage]:
        return iter(self.usage)

    def __len__(self) -> int:
        return len(self.usage)

    def __getitem__(self, index: int) -> Usage:
        return self.usage[index]

    def __str__(self) -> str:
        return "\n".join(accounts(self.usage))

    def to_json(self) -> str:
        return json.dumps(self, default=vars)

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self.to_json()))


def usage_now(report: Report) -> str:
    entries = RunAccounts.of(report).usage
    blocks, known = accounts(entries, report.updated), {(it.node, it.pid) for it in entries}
    slow = [it.name for it in report.processes if it.alive and (it.node, it.pid) not in known]
    if slow and not report.has_ended:
        blocks.append(plain(f"leakwatch: no answer from {first_few(slow)}"))
    return "\n".join(blocks)


def largest_first(entries: Sequence[Usage]) -> list[Usage]:
    """The largest process and the largest GPU come before the others."""
    ranked = sorted(entries, key=lambda it: (bool(it.device), -it.bytes))
    firsts = {bool(it.device): it for it in reversed(ranked)}
    return sorted(ranked, key=lambda it: firsts[bool(it.device)] is not it)


def accounts(
    entries: Sequence[Usage],
    now: float | None = None,
    most_tables: int = MOST_TABLES,
    most_uses: int = MOST_USES,
) -> list[str]:
    """`now` is the time of the report that has them."""
    on_host = [each for each in entries if not each.device]
    whole = sum(each.bytes for each in on_host)
    large = [it for it in largest_first(entries) if it.device or it.bytes >= LEAST_SHARE * whole]
    shown, blocks = large[:most_tables], []
    if len(on_host) > 1:
        blocks.append(
            f"leakwatch: {len(on_host)} processes have {units.size(whole)} in all, "
            "with shared memory counted once"
        )
    blocks += [
        _table(each, now, most_uses, names_limit=_is_first_under_its_limit(each, shown))
        for each in shown
    ]
    for is_device, noun in ((False, "processes"), (True, "GPUs")):
        if others := [it for it in entries if bool(it.device) == is_device and it not in shown]:
            size, names = sum(it.bytes for it in others), first_few([it.process for it in others])
            count = f"{len(others)} more {noun} ({names})" if others[1:] else title_of(others[0])
            blocks.append(plain(f"leakwatch: {units.size(size)} in {count}"))
    return blocks


def title_of(entry: Usage) -> str:
    node = f" on node {node_name(entry.node)}" if entry.node else ""
    process = f"{entry.process} (pid {entry.pid}{node})"
    return plain(f"{entry.device} of {process}" if entry.device else process)


def _is_first_under_its_limit(entry: Usage, shown: Sequence[Usage]) -> bool:
    return bool(entry.device) or entry is next(
        it for it in shown if not it.device and it.node == entry.node
    )


def _table(entry: Usage, now: float | None, most_uses: int, names_limit: bool) -> str:
    heading = f"leakwatch: {units.size(entry.bytes)} in {title_of(entry)}"
    if entry.step is not None:
        heading += f" at step {entry.step:,}"
    if now and entry.time and now - entry.time > FRESH_SECONDS:
        heading += f", {units.duration(now - entry.time)} before the last report"
    rows = use_rows(entry.uses, most_uses)
    if entry.limit and names_limit:
        source, most, used = entry.limit.source, entry.limit.bytes, entry.limit.used_bytes
        rows.append(("limit", f"{units.size(most)} ({source}), with {units.size(used)} in use"))
    return "\n".join([heading, *indented(rows + [("note", entry.note or "")] * bool(entry.note))])
