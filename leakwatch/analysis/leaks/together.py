"""Joins the findings that are parts of one leak, so that it is told once and with its whole rate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from leakwatch.analysis.leaks.verdict import confirmed
from leakwatch.report import Finding

_IN_BYTES = ("retained", "unowned", "garbage", "native", "allocator", "unexplained", "gpu")


def join_parts(findings: Sequence[Finding]) -> list[Finding]:
    """The part that says most leads. The whole has the id of its oldest part."""
    wholes: dict[object, list[Finding]] = {}
    for part in sorted(findings, key=lambda it: (not _has_cause(it), -(it.per_second or 0))):
        alike = wholes.setdefault((part.node, part.pid, part.device, part.call, part.active), [])
        at = next((at for at, whole in enumerate(alike) if _is_part_of(part, whole)), None)
        if at is None:
            alike.append(part)
        else:
            alike[at] = _joined(alike[at], part)
    return [finding for alike in wholes.values() for finding in alike]


def _has_cause(finding: Finding) -> bool:
    return bool(finding.holder or finding.package or finding.cycle)


def _is_part_of(part: Finding, whole: Finding) -> bool:
    if not all(it.verdict == "leak" and it.kind in _IN_BYTES for it in (part, whole)):
        return False
    is_at_its_line = bool(part.sites) and part.place[2:] == whole.place[2:]
    if part.holder and whole.holder:
        return is_at_its_line or _owner(part) == _owner(whole) is not None
    return is_at_its_line and (not _has_cause(part) or part.cause == whole.cause)


def _owner(finding: Finding) -> object:
    """The path to the object that has the container. A module or a frame has many unrelated ones."""
    path = finding.holder_detail.path[:-1] if finding.holder_detail else ()
    return path if len(path) > 1 else None


def _joined(whole: Finding, part: Finding) -> Finding:
    def added(field: str) -> float | None:
        return sum(getattr(each, field) or 0 for each in (whole, part)) or None

    sites = {(site.file, site.line): site for site in whole.sites}
    for site in part.sites:
        known = sites.get((site.file, site.line), replace(site, bytes=None))
        sites[site.file, site.line] = replace(
            known, bytes=(known.bytes or 0) + (site.bytes or 0) or None
        )
    explains = added("explains")
    return replace(
        confirmed(whole) if part.confidence == "confirmed" else whole,
        id=min(whole.id, part.id),
        per_second=added("per_second"),
        per_step=added("per_step"),
        size=(whole.size or 0) + (part.size or 0),
        explains=explains and min(explains, 1.0),
        sites=tuple(sites.values()),
        other_holders=(*whole.other_holders, *filter(None, [part.holder]), *part.other_holders),
    )
