"""The post-mortem: whether a process ended for lack of memory, at which limit, and what took it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from leakwatch.analysis.oom import why
from leakwatch.analysis.oom.descriptors import out_of_descriptors
from leakwatch.analysis.oom.uses import (
    BUSY_SECONDS,
    LEAST_SHARE,
    leakwatch_bytes_under,
    uses_under,
    with_others,
)
from leakwatch.model.flight import (
    Ending,
    LimitUsage,
    ProcessUsage,
    RecordedLine,
    Recordings,
    Refusal,
    RunUsage,
)
from leakwatch.report import Finding, OutOfMemory, Report, Resource, Site

_SIGABRT, _SIGBUS, _SIGKILL, _SIGSEGV = 6, 7, 9, 11  # on Linux
# A kill is put down to a limit from this share of it. Less will do for memory that was rising, as the
# last of that goes unseen, and some supervisors count a library's pages once for each process.
NEAR_SHARE, NEAR_IF_RISING_SHARE = 0.9, 0.75
# A worker that may just have finished, or been ended by the program, must have been this near.
AT_THE_LIMIT_SHARE = 0.97
# A line with less than this share of the largest is not the one to name, even if it allocated last.
COMPARABLE = 0.2
# An allocation that failed longer than this before the end was dealt with.
REFUSAL_SECONDS = 5.0


class _Proof(NamedTuple):
    gauge: LimitUsage
    evidence: str
    pid: int | None = None
    at: Site | None = None
    requested_bytes: int | None = None


def explain_ending(recordings: Recordings, ending: Ending, report: Report) -> OutOfMemory | None:
    """None unless it was for lack of memory. `report` is the last one before the end."""
    if found := out_of_descriptors(ending, report):
        return found
    recordings = brought_up_to_date(recordings)
    flight, findings = recordings.flight, (*report.findings, *report.ignored)
    proof = (
        _full_shared_memory(flight, ending)
        or _failed_allocation(recordings, ending)
        or _kill(flight, ending, findings)
    )
    if proof is None:
        return None
    gauge, uses = proof.gauge, uses_under(proof.gauge, recordings, findings)
    if proof.at is None and gauge.kind != "shared_memory":
        proof = _with_busiest_line(proof, recordings)
    reason = why.decide(gauge, flight, uses, report, proof.requested_bytes)
    if reason.why == "neighbours":
        uses = with_others(uses, gauge)
    pid = proof.pid or ending.pid
    resource: Resource = "shared_memory" if gauge.kind == "shared_memory" else "memory"
    found = OutOfMemory(
        resource,
        reason.why,
        pid=pid,
        process=next((each.name for each in flight.processes if each.pid == pid), ""),
        node=report.processes[0].node if report.processes else None,
        step=flight.step,
        time=flight.time,
        requested=proof.requested_bytes,
        used=gauge.used_bytes,
        limit=gauge.limit_bytes,
        limit_source=gauge.source,
        at=proof.at,
        uses=tuple(uses),
        evidence=proof.evidence,
        cause=reason.cause,
        fix=reason.fix,
        used_by_leakwatch=leakwatch_bytes_under(gauge, recordings),
    )
    return why.with_leftovers(found)


def brought_up_to_date(recordings: Recordings) -> Recordings:
    """Adds what the records show to have happened since the main process last looked."""
    flight = recordings.flight
    later = {pid: each for pid, each in recordings.records.items() if each.time > flight.time}
    processes = {each.pid: each for each in flight.processes}
    for pid, record in later.items():
        unseen = ProcessUsage(
            pid, f"worker [{pid}]", 0, record.inherited_bytes, first_step=flight.step or 0
        )
        then = processes.get(pid, unseen)
        processes[pid] = then._replace(
            own_bytes=max(then.own_bytes + record.anonymous_bytes - then.anonymous_bytes, 0),
            anonymous_bytes=record.anonymous_bytes,
            address_space_bytes=record.address_space_bytes,
        )

    def moved(gauge: LimitUsage) -> LimitUsage:
        figure = "own_bytes" if gauge.kind == "memory" else "address_space_bytes"
        after, before = (
            sum(getattr(each, figure) for each in these if gauge.pid in (None, each.pid))
            for these in (processes.values(), flight.processes)
        )
        gain = 0 if gauge.kind == "shared_memory" else after - before
        return gauge._replace(
            used_bytes=gauge.used_bytes + gain,
            own_bytes=gauge.own_bytes + gain,
            is_rising=gauge.is_rising or gain > gauge.limit_bytes / 100,
        )

    steps = [each.step or 0 for each in later.values()]
    flight = flight._replace(
        time=max([flight.time, *(each.time for each in later.values())]),
        gauges=list(map(moved, flight.gauges)),
        processes=list(processes.values()),
        step=None if flight.step is None else max([flight.step, *steps]),
    )
    return replace(recordings, flight=flight)


def _full_shared_memory(flight: RunUsage, ending: Ending) -> _Proof | None:
    gauge = next((each for each in flight.gauges if each.kind == "shared_memory"), None)
    if gauge is None:
        return None
    used = max(gauge.used_bytes, ending.shared_memory.used_bytes if ending.shared_memory else 0)
    gauge, raised = gauge._replace(used_bytes=used, own_bytes=used), ending.raised
    if raised and raised.resource == "shared_memory":
        return _Proof(
            gauge, f"The run ended with a {raised.type} that blames shared memory.", at=raised.at
        )
    if ending.status == -_SIGBUS and used >= NEAR_IF_RISING_SHARE * gauge.limit_bytes:
        return _Proof(gauge, "It ended with a bus error, as a write to a full /dev/shm gives.")
    return None


def _failed_allocation(recordings: Recordings, ending: Ending) -> _Proof | None:
    raised, status = ending.raised, ending.status or 0
    gauges = [each for each in recordings.flight.gauges if each.kind != "shared_memory"]
    if not gauges or not (raised or status > 0 or -status in (_SIGABRT, _SIGSEGV)):
        return None
    gauge = min(gauges, key=lambda each: each.room_bytes)
    pid, refusal = _last_refusal(recordings, ending)
    if raised and (refusal or raised.resource == "memory"):
        evidence = f"The run ended with {raised.type}."
        if refusal is None:
            return _Proof(gauge, evidence, ending.pid, raised.at, raised.requested_bytes)
        at = refusal.site if refusal.site.file else raised.at
        return _Proof(gauge, evidence, pid, at, raised.requested_bytes or refusal.bytes)
    evidence = "An allocation failed, and the process ended just afterwards."
    return refusal and _Proof(gauge, evidence, pid, refusal.site, refusal.bytes)


def _last_refusal(recordings: Recordings, ending: Ending) -> tuple[int | None, Refusal | None]:
    """One that the program did not get over. A pool raises its worker's error again."""
    raised, end = ending.raised, ending.time or recordings.flight.time
    for pid, record in sorted(recordings.records.items(), key=lambda item: item[0] != ending.pid):
        if (refusal := record.refusal) is None:
            continue
        is_recent, says_so = end - refusal.time < REFUSAL_SECONDS, bool(raised and raised.resource)
        if pid != ending.pid or not refusal.site.file:
            is_it = is_recent and (says_so or (pid == ending.pid and not raised))
        elif raised and raised.at:
            is_there = refusal.site.stack[:1] == raised.at.stack[:1]
            is_it = is_there and (is_recent or says_so)
        else:
            is_it = is_recent
        if is_it:
            return pid, refusal
    return None, None


def _kill(flight: RunUsage, ending: Ending, findings: Sequence[Finding]) -> _Proof | None:
    gauges = [each for each in flight.gauges if each.kind == "memory"]
    if ending.raised or ending.status not in (None, -_SIGKILL) or not gauges:
        return None
    is_counted = None not in (flight.kill_count, ending.kill_count)
    if is_counted and (ending.kill_count or 0) > (flight.kill_count or 0):
        return _Proof(gauges[0], "The cgroup's count of kills for lack of memory went up.")
    gauge = max(gauges, key=lambda each: each.used_bytes / each.limit_bytes)
    is_rising = gauge.is_rising or any(each.active and each.per_second for each in findings)
    if is_counted and gauge is gauges[0]:  # the kernel did not do it, but a scheduler may have
        near = NEAR_SHARE if is_rising else math.inf
    else:
        near = NEAR_IF_RISING_SHARE if gauge.is_rising else NEAR_SHARE
    if ending.may_be_orderly and not is_rising:
        return None
    if ending.may_be_orderly or (ending.pid != flight.processes[0].pid and not is_rising):
        near = max(near, AT_THE_LIMIT_SHARE)
    if gauge.used_bytes < near * gauge.limit_bytes:
        return None
    how = "was killed" if ending.status else "ended abruptly"
    where = "as memory rose to" if is_rising else "close to"
    return _Proof(
        gauge, f"It {how} {where} the limit. No count of the kernel's confirms the cause."
    )


def _with_busiest_line(proof: _Proof, recordings: Recordings) -> _Proof:
    """The largest of those that were allocating, or filling a block, at the end."""

    def is_filling(line: RecordedLine) -> bool:
        return line.unwritten_bytes > max(gauge.room_bytes, LEAST_SHARE * gauge.limit_bytes)

    gauge, records = proof.gauge, recordings.records
    lines = [
        line
        for process in recordings.flight.processes
        for line in (records[process.pid].lines if process.pid in records else ())
        if line.resident_bytes >= LEAST_SHARE * process.own_bytes
    ]
    if not lines:
        return proof
    largest = max(line.resident_bytes for line in lines)
    lines = [it for it in lines if it.resident_bytes >= COMPARABLE * largest or is_filling(it)]
    newest = max(line.time for line in lines)
    busy = [line for line in lines if newest - line.time < BUSY_SECONDS or is_filling(line)]
    line = max(busy, key=lambda each: (is_filling(each), each.resident_bytes))
    is_one_block = is_filling(line) and line.largest_block_bytes > line.unwritten_bytes
    at = line.site if line.site.file else recordings.flight.waiting_at or line.site
    return proof._replace(at=at, requested_bytes=line.largest_block_bytes if is_one_block else None)
