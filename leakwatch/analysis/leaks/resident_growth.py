"""Scales findings to resident memory: allocators count what was requested, the kernel what was written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from leakwatch.analysis.leaks.attribution import AGREEMENT_SHARE
from leakwatch.analysis.leaks.finding_tracker import TrackedFinding
from leakwatch.analysis.leaks.growth import find_growth
from leakwatch.analysis.leaks.history import LEAST_RESIDENT, History
from leakwatch.analysis.leaks.metrics import RESIDENT
from leakwatch.report import Finding


def resident_share(findings: Sequence[TrackedFinding], history: History) -> float | None:
    """The share of these findings' growth that is written to, or None if that cannot be told now."""
    if not findings:
        return None
    age = history.now.seconds - min(tracked.start.seconds for tracked in findings)
    growth = find_growth(history.series[RESIDENT], lambda _: 0, age)
    if not (growth and growth.is_clear and growth.seconds > age / 2):
        return None
    per_step = sum(tracked.finding.per_step or 0 for tracked in findings)
    shares = [growth.per_second / sum(tracked.per_second for tracked in findings)]
    shares += [growth.per_step / per_step] if growth.per_step and per_step else []
    return max(shares) if max(shares) < AGREEMENT_SHARE else 1.0


def as_resident(finding: Finding, share: float) -> Finding:
    """Scales a finding by `share`. A holder's barely written arrays count in full, as they may yet be."""
    if share == 1 or (finding.holder and (finding.ceiling or share < LEAST_RESIDENT)):
        return finding
    detail = finding.holder_detail
    return replace(
        finding,
        per_second=finding.per_second and finding.per_second * share,
        per_step=finding.per_step and finding.per_step * share,
        size=finding.size and round(finding.size * share),
        sites=tuple(
            replace(it, bytes=it.bytes and round(it.bytes * share)) for it in finding.sites
        ),
        holder_detail=detail
        and replace(detail, bytes=detail.bytes and round(detail.bytes * share)),
    )
