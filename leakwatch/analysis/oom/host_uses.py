"""The rows of the host's account, from each process's recorded lines, largest holders and findings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from leakwatch.analysis.leaks.ownership import is_named_in
from leakwatch.analysis.oom.account import (
    MOST_SITES,
    NAMES,
    OTHER_RANKS,
    OTHERS,
    account,
    line_of,
    scaled_to_fit,
)
from leakwatch.model.flight import (
    Holding,
    Holdings,
    LimitUsage,
    ProcessUsage,
    Record,
    RecordedLine,
    Recordings,
    RunUsage,
)
from leakwatch.model.readings import MIB
from leakwatch.report import COUNTED_KINDS, Finding, Report, Site, Use, UseKind, Vitals

# A line that has allocated within this time before a record is still at it.
BUSY_SECONDS = 1.0
# Blocks with more than this share of their pages still to come have yet to fill.
UNWRITTEN_SHARE = 0.1
# leakwatch's modules, with about half of the standard ones that they import, since the program will
# have the rest. And its extension's arrays, most of which are never written to.
MODULES_BYTES, STATIC_BYTES = 10 * MIB, 4 * MIB
NOT_MEMORY = (*COUNTED_KINDS, "gpu", "mapped")
SHARED_MEMORY = "shared memory"
GARBAGE = NAMES["garbage"]
INHERITED_PAGES = "copies of the parent's pages"


def uses_under(usage: LimitUsage, recordings: Recordings, last: Report) -> tuple[Use, ...]:
    """What takes the room under one limit on memory or address space. `last` is the latest report."""
    run, uses, background = recordings.run_usage, [], []
    findings, vitals = (*last.findings, *last.ignored), {it.pid: it.vitals for it in last.processes}
    main_pid, counts_unwritten = run.processes[0].pid, usage.kind == "address_space"
    processes = [each for each in run.processes if usage.pid in (None, each.pid)]
    last_step_at = usage.floors[-2][0] if len(usage.floors) > 1 else math.inf
    for process in processes:
        record, holdings = recordings.records.get(process.pid), recordings.holdings.get(process.pid)
        if record and run.waiting_at and process.pid == main_pid:
            record = _with_waiting_line(record, run.waiting_at)
        own = [each for each in findings if each.pid == process.pid]
        own_uses = uses_of_process(process, record, holdings, own, counts_unwritten, last_step_at)
        uses += own_uses
        if not counts_unwritten:
            background += background_of(process, record, vitals.get(process.pid), own_uses, own)
    background.sort(key=lambda use: use.kind == "mapped")  # which most limits do not count
    names = [each.name for each in processes]
    return account(_with_shared_holders(uses), usage.used_bytes, names, background=background)


def background_of(
    process: ProcessUsage,
    record: Record | None,
    vitals: Vitals | None,
    uses: Sequence[Use],
    findings: Sequence[Finding],
) -> list[Use]:
    """The rows of a process that are none of its own data, the surest first. `uses` are the others."""
    record = record or Record(process.pid, 0, 0, 0)
    ours = leakwatch_bytes(record) or 0
    named_older = sum(use.bytes for use in uses if not use.sites and use.holder != SHARED_MEMORY)
    amounts: dict[UseKind, int] = {
        "leakwatch": ours,
        "imports": max(record.imported_bytes, (vitals and vitals.imported_bytes) or 0),
        "older": record.older_bytes - record.inherited_bytes - named_older - MODULES_BYTES,
        "allocator": (vitals and vitals.allocator_free_bytes) or 0,
    }
    left = min(process.own_bytes, process.anonymous_bytes)
    left -= sum(use.bytes for use in uses if use.holder != SHARED_MEMORY)
    for kind, amount in amounts.items():
        amounts[kind] = max(min(amount, left), 0)
        left -= amounts[kind]
    amounts["mapped"] = process.own_bytes - process.anonymous_bytes - process.shared_bytes
    pinning = tuple(
        replace(site, bytes=None)
        for it in findings
        if it.kind == "allocator"
        for site in it.sites[:1]
    )
    return [
        Use(size, None, NAMES[kind], pinning * (kind == "allocator"), (process.name,), kind=kind)
        for kind, size in amounts.items()
        if size > 0
    ]


def leakwatch_bytes(record: Record) -> int | None:
    """A forked worker shares the pages of its parent's modules."""
    resident = record.leakwatch_resident_bytes
    return None if resident is None else resident + MODULES_BYTES * (not record.inherited_bytes)


def leakwatch_bytes_under(usage: LimitUsage, recordings: Recordings) -> int | None:
    """About how much of what is in use under a limit is leakwatch's own. None if no record says."""
    if usage.kind == "shared_memory":
        return None
    amounts = []
    for process in recordings.run_usage.processes:
        record = recordings.records.get(process.pid)
        if record and usage.pid in (None, process.pid):
            mapped = record.leakwatch_address_space_bytes
            if usage.kind == "address_space" and mapped is not None:
                amounts.append(mapped + MODULES_BYTES + STATIC_BYTES)
            else:
                amounts.append(leakwatch_bytes(record) or 0)
    return sum(amounts) or None


def with_others(uses: Sequence[Use], usage: LimitUsage, run: RunUsage) -> tuple[Use, ...]:
    """Takes what is not this run's, or this rank's, out of the rest."""
    name = OTHER_RANKS if run.has_other_ranks else OTHERS
    others = Use(usage.used_bytes - usage.own_bytes, holder=name)
    return account([others, *uses[:-1]], usage.used_bytes, uses[-1].processes)


def _with_waiting_line(record: Record, waiting_at: Site) -> Record:
    """What a library's own threads have just allocated is for the line that waits for them."""
    lines = [
        replace(line, site=replace(waiting_at, native=line.site.native))
        if line.site.file is None and record.time - line.time < BUSY_SECONDS
        else line
        for line in record.lines
    ]
    return replace(record, lines=lines)


def uses_of_process(
    process: ProcessUsage,
    record: Record | None,
    holdings: Holdings | None = None,
    findings: Sequence[Finding] = (),
    counts_unwritten: bool = False,
    last_step_at: float = math.inf,
) -> list[Use]:
    holdings, record = holdings or Holdings(), record or Record(process.pid, 0, 0, 0)
    findings = [_without_holes(it) for it in findings if it.kind not in (*NOT_MEMORY, "allocator")]
    whole = min(process.own_bytes, process.anonymous_bytes)
    uses = []
    for line in record.lines:
        size = line.allocated_bytes if counts_unwritten else line.resident_bytes
        # A block that has only just been made is being written, and is no buffer that fills.
        is_settled = line.time < min(record.time - BUSY_SECONDS, last_step_at)
        is_buffer = is_settled and line.unwritten_bytes > UNWRITTEN_SHARE * line.allocated_bytes
        ceiling = line.allocated_bytes if is_buffer else None
        use = Use(size, sites=(replace(line.site, bytes=size),), ceiling=ceiling)
        uses.append(_with_holder(use, line, holdings.items, findings))
    uses = scaled_to_fit(uses, process.address_space_bytes if counts_unwritten else whole)
    unrecorded = max(whole - max(sum(use.bytes for use in uses), record.recorded_bytes), 0)
    older = _older_than_the_recorder(uses, holdings, unrecorded)
    older += _of_findings([*uses, *older], findings)
    uses += scaled_to_fit(older, unrecorded)
    if not counts_unwritten and process.own_bytes > process.anonymous_bytes:
        uses.append(Use(process.shared_bytes, holder=SHARED_MEMORY))
    return [
        replace(use, processes=(process.name,), kind="garbage" if use.holder == GARBAGE else None)
        for use in uses
        if use.bytes > 0
    ]


def _without_holes(finding: Finding) -> Finding:
    """Those have a row of their own, and so has garbage."""
    share = 1 - (finding.holes or 0)
    return replace(
        finding,
        holder=GARBAGE if finding.kind == "garbage" else finding.holder,
        size=finding.size and round(finding.size * share),
        ceiling=finding.ceiling and round(finding.ceiling * (share if finding.holder else 1)),
    )


def _with_holder(
    use: Use, line: RecordedLine, holdings: Sequence[Holding], findings: Sequence[Finding]
) -> Use:
    if holding := _holding_of(line, holdings):
        return replace(use, holder=holding.name, ceiling=holding.ceiling_bytes or use.ceiling)
    for finding in findings:
        if any(line_of(site) == line_of(line.site) for site in finding.sites):
            return replace(use, holder=finding.holder, ceiling=finding.ceiling or use.ceiling)
    return use


def _holding_of(line: RecordedLine, holdings: Sequence[Holding]) -> Holding | None:
    """Small objects have no samples. They go to a holder with recorded blocks that their code names."""
    found = (each for each in holdings if line.place in each.places)
    named = (it for it in holdings if it.shares and is_named_in(it.name, line.context))
    return next(found, None) or (next(named, None) if line.is_in_arenas else None)


def _older_than_the_recorder(
    of_lines: Sequence[Use], holdings: Holdings, unrecorded: int
) -> list[Use]:
    """Holders of blocks from before the watch. What has grown unrecorded since the heap was searched
    is shared out among those that are buffers with room left."""
    older = []
    for name, resident, ceiling, shares, _ in holdings.items:
        recorded = sum(use.bytes for use in of_lines if use.holder == name)
        if (size := resident - round(max(recorded, sum(shares.values())))) > 0:
            older.append(Use(size, holder=name, ceiling=ceiling))
    weight = sum(use.bytes for use in older if use.ceiling)
    gained = max(unrecorded - holdings.unrecorded_bytes, 0)
    return [
        replace(use, bytes=min(use.bytes + gained * use.bytes // weight, use.ceiling))
        if use.ceiling
        else use
        for use in older
    ]


def _of_findings(known: Sequence[Use], findings: Sequence[Finding]) -> list[Use]:
    """Those whose holder and lines are in no known row."""
    holders = {use.holder for use in known} - {None}
    places = {line_of(site) for use in known for site in use.sites}
    return [
        Use(
            each.size or 0,
            holder=INHERITED_PAGES if each.kind == "copy_on_write" else each.holder,
            sites=each.sites[:MOST_SITES],
            ceiling=each.ceiling,
        )
        for each in findings
        if each.holder or each.sites or each.kind == "copy_on_write"
        if each.holder not in holders and places.isdisjoint(map(line_of, each.sites))
    ]


def _with_shared_holders(uses: list[Use]) -> list[Use]:
    """A line whose holder was found in one process is taken to have the same one in the others."""

    def origin(use: Use) -> object:
        return line_of(use.sites[0]), use.sites[0].stack[:1]

    holders = {origin(use): use.holder for use in uses if use.sites and use.holder}
    return [replace(use, holder=use.holder or holders.get(origin(use))) for use in uses]
