"""Whether a run ended for lack of descriptors or of mappings, which are counted one by one."""

from __future__ import annotations

from leakwatch.model.flight import Ending
from leakwatch.report import OutOfMemory, Report

# A run that fell silent with so little time left for its descriptors could open no more reports.
LAST_SECONDS = 6.0


def out_of_descriptors(ending: Ending, report: Report) -> OutOfMemory | None:
    process = next((each for each in report.processes if each.pid == ending.pid), None)
    if not (process and process.vitals and process.descriptor_limit):
        return None
    raised, used = ending.raised, process.vitals.descriptors or 0
    is_rising = ending.descriptors_per_second > 0
    would_be = used + LAST_SECONDS * ending.descriptors_per_second
    if raised and raised.resource == "descriptors":
        evidence = f"The run ended with {raised.type}, for too many open files."
    elif is_rising and would_be >= process.descriptor_limit and (ending.status or 0) >= 0:
        evidence = "The reports ended as the last descriptors were being taken."
    else:
        return None
    opening = (
        it for it in report.findings if it.kind == "descriptors" or it.descriptors_per_second
    )
    leak = next(opening, None)
    return OutOfMemory(
        "descriptors",
        "leak" if leak or (is_rising and report.step) else "size",
        pid=process.pid,
        process=process.name,
        step=report.step,
        time=report.updated,
        used=used,
        limit=process.descriptor_limit,
        limit_source="ulimit -n",
        at=leak.sites[0] if leak and leak.sites else raised and raised.at,
        evidence=evidence,
        cause=leak.cause if leak else "More files and sockets were open than the limit allows.",
        fix=leak.fix if leak else "Close each one once it is used, or raise `ulimit -n`.",
    )


def out_of_mappings(ending: Ending, report: Report) -> OutOfMemory | None:
    """The kernel then refuses memory however much of it is free."""
    raised = ending.raised
    if not (raised and raised.mappings):
        return None
    return OutOfMemory(
        "mappings",
        "leak" if report.step else "size",
        pid=ending.pid,
        process=next((each.name for each in report.processes if each.pid == ending.pid), ""),
        step=report.step,
        time=ending.time,
        used=raised.mappings.used_bytes,
        limit=raised.mappings.bytes,
        limit_source=raised.mappings.source,
        at=raised.at,
        evidence=f"The run ended with {raised.type}, and had as many mappings as the kernel allows.",
        cause="Each mapped file, shared segment and thread counts as a mapping, however small it is.",
        fix="Close each one once it is used or keep a copy of its data, or raise `vm.max_map_count`.",
    )
