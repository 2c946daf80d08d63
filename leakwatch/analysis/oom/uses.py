"""What takes a run's memory: recorded lines, holders and findings, in parts that add up to the whole."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from leakwatch.analysis.leaks.ownership import is_named_in
from leakwatch.model.flight import (
    Holding,
    Holdings,
    LimitUsage,
    ProcessUsage,
    Record,
    RecordedLine,
    Recordings,
)
from leakwatch.model.readings import MIB
from leakwatch.report import COUNTED_KINDS, Finding, Site, Use

MOST_USES = 8
MOST_SITES = 3
# Anything smaller than this share of the whole is part of the rest.
LEAST_SHARE = 0.02
# A line that has allocated within this time before a record is still at it.
BUSY_SECONDS = 1.0
# Blocks with more than this share of their pages still to come have yet to fill.
UNWRITTEN_SHARE = 0.1
# leakwatch's modules, with about half of the standard ones that they import, since the program will
# have the rest. And its extension's arrays, most of which are never written to.
MODULES_BYTES, STATIC_BYTES = 10 * MIB, 4 * MIB
NOT_MEMORY = (*COUNTED_KINDS, "gpu", "mapped")
SHARED_MEMORY = "shared memory"
OTHERS = "processes outside the run"
INHERITED_PAGES = "copies of the parent's pages"


def uses_under(
    gauge: LimitUsage, recordings: Recordings, findings: Sequence[Finding]
) -> tuple[Use, ...]:
    """What takes the room under one limit."""
    if gauge.kind == "shared_memory":  # a segment belongs to no one process
        return (Use(gauge.used_bytes),)
    flight, uses = recordings.flight, []
    main_pid, counts_unwritten = flight.processes[0].pid, gauge.kind == "address_space"
    processes = [each for each in flight.processes if gauge.pid in (None, each.pid)]
    last_step_at = gauge.floors[-2][0] if len(gauge.floors) > 1 else math.inf
    for process in processes:
        record, holdings = recordings.records.get(process.pid), recordings.holdings.get(process.pid)
        if record and flight.waiting_at and process.pid == main_pid:
            record = _with_waiting_line(record, flight.waiting_at)
        own = [each for each in findings if each.pid == process.pid]
        uses += uses_of_process(process, record, holdings, own, counts_unwritten, last_step_at)
    return listed(uses, gauge.used_bytes, [each.name for each in processes])


def leakwatch_bytes_under(gauge: LimitUsage, recordings: Recordings) -> int | None:
    """About how much of what is in use under a limit is leakwatch's own. None if no record says."""
    if gauge.kind == "shared_memory":
        return None
    amounts = []
    for process in recordings.flight.processes:
        record = recordings.records.get(process.pid)
        if record and gauge.pid in (None, process.pid):
            resident, mapped = record.leakwatch_resident_bytes, record.leakwatch_address_space_bytes
            # A forked worker shares the pages of its parent's modules, but not its address space.
            if gauge.kind == "address_space" and mapped is not None:
                amounts.append(mapped + MODULES_BYTES + STATIC_BYTES)
            elif resident is not None:
                amounts.append(resident + MODULES_BYTES * (not record.inherited_bytes))
    return sum(amounts) or None


def with_others(uses: Sequence[Use], gauge: LimitUsage) -> tuple[Use, ...]:
    """Takes what is not the run's out of the rest."""
    others = Use(gauge.used_bytes - gauge.own_bytes, holder=OTHERS)
    return listed([others, *uses[:-1]], gauge.used_bytes, uses[-1].processes)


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
    findings = [each for each in findings if each.kind not in NOT_MEMORY]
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
    uses = _within(uses, process.address_space_bytes if counts_unwritten else whole)
    unrecorded = max(whole - max(sum(use.bytes for use in uses), record.recorded_bytes), 0)
    older = _older_than_the_ledger(uses, holdings, unrecorded)
    older += _of_findings([*uses, *older], findings)
    uses += _within(older, unrecorded)
    if not counts_unwritten and process.own_bytes > process.anonymous_bytes:
        uses.append(Use(process.shared_bytes, holder=SHARED_MEMORY))
    return [replace(use, processes=(process.name,)) for use in uses if use.bytes > 0]


def _within(uses: list[Use], most: int) -> list[Use]:
    """Samples are estimates, and the kernel's figure is the truth."""
    scale = min(most / max(sum(use.bytes for use in uses), 1), 1)
    return [_resized(use, round(use.bytes * scale)) for use in uses]


def _resized(use: Use, size: int) -> Use:
    sites = (
        replace(site, bytes=size * (site.bytes or 0) // max(use.bytes, 1)) for site in use.sites
    )
    return replace(use, bytes=size, sites=tuple(sites))


def _with_holder(
    use: Use, line: RecordedLine, holdings: Sequence[Holding], findings: Sequence[Finding]
) -> Use:
    if holding := _holding_of(line, holdings):
        return replace(use, holder=holding.name, ceiling=holding.ceiling_bytes or use.ceiling)
    for finding in findings:
        if any(_place(site) == _place(line.site) for site in finding.sites):
            return replace(use, holder=finding.holder, ceiling=finding.ceiling or use.ceiling)
    return use


def _holding_of(line: RecordedLine, holdings: Sequence[Holding]) -> Holding | None:
    """Small objects go to a container that grew while the ledger was open, if their code names it."""
    found = (each for each in holdings if line.place in each.places)
    named = (it for it in holdings if it.shares and is_named_in(it.name, line.context))
    return next(found, None) or (next(named, None) if line.is_in_arenas else None)


def _older_than_the_ledger(
    of_lines: Sequence[Use], holdings: Holdings, unrecorded: int
) -> list[Use]:
    """What the ledger has not seen, and has grown since the look, is the filling of such buffers."""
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
    holders = {use.holder for use in known} - {None}
    places = {_place(site) for use in known for site in use.sites}
    return [
        Use(
            each.size or 0,
            holder=INHERITED_PAGES if each.kind == "copy_on_write" else each.holder,
            sites=each.sites[:MOST_SITES],
            ceiling=each.ceiling,
        )
        for each in findings
        if each.holder or each.sites or each.kind == "copy_on_write"
        if each.holder not in holders and places.isdisjoint(map(_place, each.sites))
    ]


def _place(site: Site) -> tuple[str | None, int | None]:
    return site.file or site.native, site.line


def _origin(site: Site) -> object:
    return _place(site), site.stack[:1]


def listed(uses: Iterable[Use], whole: int, processes: Sequence[str] = ()) -> tuple[Use, ...]:
    """The largest first, and then the rest. One line, or one holder, in several processes is one use."""
    uses = list(uses)
    holders = {_origin(use.sites[0]): use.holder for use in uses if use.sites and use.holder}
    alike: dict[object, list[Use]] = defaultdict(list)
    for use in uses:
        holder = use.holder or holders.get(_origin(use.sites[0]))
        alike[holder or _place(use.sites[0])].append(replace(use, holder=holder))
    joined = sorted(_within(list(map(_joined, alike.values())), whole), key=lambda use: -use.bytes)
    largest = [use for use in joined[:MOST_USES] if use.bytes >= LEAST_SHARE * whole]
    rest = max(whole - sum(use.bytes for use in largest), 0)
    return (*largest, Use(rest, processes=tuple(processes)))


def _joined(uses: list[Use]) -> Use:
    sites: dict[object, Site] = {}
    by_process: dict[tuple[str, ...], list[Use]] = defaultdict(list)
    for use in uses:
        by_process[use.processes].append(use)
        for site in use.sites:
            earlier = sites.get(_place(site), replace(site, bytes=0))
            sites[_place(site)] = replace(earlier, bytes=(earlier.bytes or 0) + (site.bytes or 0))
    ceilings = [max(use.ceiling or 0 for use in each) for each in by_process.values()]
    return Use(
        sum(use.bytes for use in uses),
        holder=uses[0].holder,
        sites=tuple(sorted(sites.values(), key=lambda site: -(site.bytes or 0))[:MOST_SITES]),
        processes=tuple(name for names in by_process for name in names),
        ceiling=sum(ceilings) or None,
    )
