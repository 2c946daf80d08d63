"""The post-mortem: whether a process ended for lack of memory, at which limit, and what took it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from leakwatch.analysis.oom.account import LEAST_SHARE
from leakwatch.analysis.oom.counted import out_of_descriptors, out_of_mappings
from leakwatch.analysis.oom.host import HostMemory, SharedMemory
from leakwatch.analysis.oom.host_uses import BUSY_SECONDS, leakwatch_bytes_under
from leakwatch.analysis.oom.why import MemorySource, explain
from leakwatch.model.flight import (
    Ending,
    LimitUsage,
    ProcessUsage,
    RecordedLine,
    Recordings,
    Refusal,
    RunUsage,
)
from leakwatch.report import Finding, OutOfMemory, Report, Site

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


class _Evidence(NamedTuple):
    """Which limit ended the process, and how that is known."""

    usage: LimitUsage
    text: str
    pid: int | None = None
    at: Site | None = None
    requested_bytes: int | None = None


def explain_ending(recordings: Recordings, ending: Ending, report: Report) -> OutOfMemory | None:
    """None unless it was for lack of memory. `report` is the last one before the end."""
    if found := out_of_descriptors(ending, report) or out_of_mappings(ending, report):
        return found
    recordings = brought_up_to_date(recordings)
    run, findings = recordings.run_usage, (*report.findings, *report.ignored)
    evidence = (
        _full_shared_memory(run, ending)
        or _failed_allocation(recordings, ending)
        or _kill(run, ending, findings)
    )
    if evidence is None:
        return None
    source: MemorySource
    if evidence.usage.kind == "shared_memory":
        source = SharedMemory(evidence.usage)
    else:
        evidence = evidence if evidence.at else _with_busiest_line(evidence, recordings)
        source = HostMemory(evidence.usage, recordings, report, evidence.requested_bytes)
    pid = evidence.pid or ending.pid
    return replace(
        explain(source, run.time, evidence.at, evidence.text),
        pid=pid,
        process=next((each.name for each in run.processes if each.pid == pid), ""),
        node=report.processes[0].node if report.processes else None,
        step=run.step,
        used_by_leakwatch=leakwatch_bytes_under(evidence.usage, recordings),
    )


def brought_up_to_date(recordings: Recordings) -> Recordings:
    """Adds what the records show to have happened since the main process last looked."""
    run = recordings.run_usage
    later = {pid: each for pid, each in recordings.records.items() if each.time > run.time}
    processes = {each.pid: each for each in run.processes}
    for pid, record in later.items():
        unseen = ProcessUsage(
            pid, f"worker [{pid}]", 0, record.inherited_bytes, first_step=run.step or 0
        )
        then = processes.get(pid, unseen)
        processes[pid] = then._replace(
            own_bytes=max(then.own_bytes + record.anonymous_bytes - then.anonymous_bytes, 0),
            anonymous_bytes=record.anonymous_bytes,
            address_space_bytes=record.address_space_bytes,
        )

    def moved(usage: LimitUsage) -> LimitUsage:
        figure = "own_bytes" if usage.kind == "memory" else "address_space_bytes"
        after, before = (
            sum(getattr(each, figure) for each in these if usage.pid in (None, each.pid))
            for these in (processes.values(), run.processes)
        )
        gain = 0 if usage.kind == "shared_memory" else after - before
        return usage._replace(
            used_bytes=usage.used_bytes + gain,
            own_bytes=usage.own_bytes + gain,
            is_rising=usage.is_rising or gain > usage.limit_bytes / 100,
        )

    steps = [each.step or 0 for each in later.values()]
    run = run._replace(
        time=max([run.time, *(each.time for each in later.values())]),
        gauges=list(map(moved, run.gauges)),
        processes=list(processes.values()),
        step=None if run.step is None else max([run.step, *steps]),
    )
    return replace(recordings, run_usage=run)


def _full_shared_memory(run: RunUsage, ending: Ending) -> _Evidence | None:
    usage = next((each for each in run.gauges if each.kind == "shared_memory"), None)
    if usage is None:
        return None
    used = max(usage.used_bytes, ending.shared_memory.used_bytes if ending.shared_memory else 0)
    usage, raised = usage._replace(used_bytes=used, own_bytes=used), ending.raised
    if raised and raised.resource == "shared_memory":
        text = f"The run ended with a {raised.type} that blames shared memory."
        return _Evidence(usage, text, at=raised.at)
    if ending.status == -_SIGBUS and used >= NEAR_IF_RISING_SHARE * usage.limit_bytes:
        return _Evidence(usage, "It ended with a bus error, as a write to a full /dev/shm gives.")
    return None


def _failed_allocation(recordings: Recordings, ending: Ending) -> _Evidence | None:
    raised, status = ending.raised, ending.status or 0
    usages = [each for each in recordings.run_usage.gauges if each.kind != "shared_memory"]
    if not usages or not (raised or status > 0 or -status in (_SIGABRT, _SIGSEGV)):
        return None
    usage = min(usages, key=lambda each: each.room_bytes)
    pid, refusal = _last_refusal(recordings, ending)
    if raised and (refusal or raised.resource == "memory"):
        text = f"The run ended with {raised.type}."
        if refusal is None:
            return _Evidence(usage, text, ending.pid, raised.at, raised.requested_bytes)
        at = refusal.site if refusal.site.file else raised.at
        return _Evidence(usage, text, pid, at, raised.requested_bytes or refusal.bytes)
    text = "An allocation failed, and the process ended just afterwards."
    return refusal and _Evidence(usage, text, pid, refusal.site, refusal.bytes)


def _last_refusal(recordings: Recordings, ending: Ending) -> tuple[int | None, Refusal | None]:
    """The failed allocation that ended the run. It may be a worker's, whose pool raises it again."""
    raised, end = ending.raised, ending.time or recordings.run_usage.time
    error_says_so = bool(raised and raised.resource)
    for pid, record in sorted(recordings.records.items(), key=lambda item: item[0] != ending.pid):
        if (refusal := record.refusal) is None:
            continue
        is_recent = end - refusal.time < REFUSAL_SECONDS
        if pid != ending.pid or not refusal.site.file:
            is_fatal = is_recent and (error_says_so or (pid == ending.pid and not raised))
        elif raised and raised.at:
            is_there = refusal.site.stack[:1] == raised.at.stack[:1]
            is_fatal = is_there and (is_recent or error_says_so)
        else:
            is_fatal = is_recent
        if is_fatal:
            return pid, refusal
    return None, None


def _kill(run: RunUsage, ending: Ending, findings: Sequence[Finding]) -> _Evidence | None:
    usages = [each for each in run.gauges if each.kind == "memory"]
    if ending.raised or ending.status not in (None, -_SIGKILL) or not usages:
        return None
    is_counted = None not in (run.kill_count, ending.kill_count)
    if is_counted and (ending.kill_count or 0) > (run.kill_count or 0):
        return _Evidence(usages[0], "The cgroup's count of kills for lack of memory went up.")
    usage = max(usages, key=lambda each: each.used_bytes / each.limit_bytes)
    is_rising = usage.is_rising or any(each.active and each.per_second for each in findings)
    if is_counted and usage is usages[0]:  # the kernel did not do it, but a scheduler may have
        near = NEAR_SHARE if is_rising else math.inf
    else:
        near = NEAR_IF_RISING_SHARE if usage.is_rising else NEAR_SHARE
    if ending.may_be_orderly and not is_rising:
        return None
    if ending.may_be_orderly or (ending.pid != run.processes[0].pid and not is_rising):
        near = max(near, AT_THE_LIMIT_SHARE)
    if usage.used_bytes < near * usage.limit_bytes:
        return None
    how = "was killed" if ending.status else "ended abruptly"
    where = "as memory rose to" if is_rising else "close to"
    text = f"It {how} {where} the limit. No count of the kernel's confirms the cause."
    return _Evidence(usage, text)


def _with_busiest_line(evidence: _Evidence, recordings: Recordings) -> _Evidence:
    """The largest of those that were allocating, or filling a block, at the end."""

    def is_filling(line: RecordedLine) -> bool:
        return line.unwritten_bytes > max(usage.room_bytes, LEAST_SHARE * usage.limit_bytes)

    usage, records = evidence.usage, recordings.records
    lines = [
        line
        for process in recordings.run_usage.processes
        for line in (records[process.pid].lines if process.pid in records else ())
        if line.resident_bytes >= LEAST_SHARE * process.own_bytes
    ]
    if not lines:
        return evidence
    largest = max(line.resident_bytes for line in lines)
    lines = [it for it in lines if it.resident_bytes >= COMPARABLE * largest or is_filling(it)]
    newest = max(line.time for line in lines)
    busy = [line for line in lines if newest - line.time < BUSY_SECONDS or is_filling(line)]
    line = max(busy, key=lambda each: (is_filling(each), each.resident_bytes))
    is_one_block = is_filling(line) and line.largest_block_bytes > line.unwritten_bytes
    at = line.site if line.site.file else recordings.run_usage.waiting_at or line.site
    requested = line.largest_block_bytes if is_one_block else None
    return evidence._replace(at=at, requested_bytes=requested)
