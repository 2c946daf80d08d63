"""Findings for growth that no traced line accounts for: some of it a leak, most of it not."""

from __future__ import annotations

import math
from dataclasses import replace

from leakwatch.analysis import accounts
from leakwatch.analysis.attribution import Suspect
from leakwatch.analysis.causes import Evidence, describe
from leakwatch.analysis.diagnosis import Diagnosis, held_by, sites_around
from leakwatch.readings import MIB, Holding, Inspection, Reserve
from leakwatch.report import Finding, HolderDetail

# A fixed buffer smaller than this cannot be why a run dies.
LEAST_RESERVE_BYTES = 24 * MIB
# Pages that fill no known buffer are mentioned from this amount on.
LEAST_UNNAMED_BYTES = 64 * MIB


def diagnose(suspect: Suspect, inspection: Inspection) -> list[Diagnosis]:
    account, rise = suspect.account, suspect.measured
    is_leak = account.kind not in ("filling", "allocator", "mapped", "shared")
    finding = Finding(
        verdict="leak" if is_leak else "bounded",
        kind=account.kind,
        per_second=rise.per_second,
        per_step=rise.per_step,
        size=int(rise.amount),
        explains=0.0 if account.kind == "unexplained" else None,
    )
    holding = _holder(account, inspection) if rise.amount >= account.least_amount else None
    if holding:
        finding = _held(finding, holding, inspection)
    elif not is_leak and account is not accounts.FREE:
        reserves = [each for each in inspection.reserves if not each.refilled_each_cycle]
        is_unnamed = account is accounts.TOUCHED and not inspection.reserves
        if sum(each.bytes for each in reserves) >= LEAST_RESERVE_BYTES:
            finding = _filling(finding, reserves)
        elif not (is_unnamed and rise.amount >= LEAST_UNNAMED_BYTES):
            return []
    return [Diagnosis(describe(Evidence(finding, holding, frozenset(), inspection)), rise)]


def _holder(account: accounts.Account, inspection: Inspection) -> Holding | None:
    """Neither a device's allocator nor one that a library brings along, as Arrow does, is traced.
    Their growth is put down to a growing container of objects that own such memory."""
    growing = [each for each in inspection.holdings if each.grew]
    if account is accounts.GPU:
        on_device = [each for each in growing if each.on_device]
        return max(on_device, key=lambda each: each.deep_bytes or 0, default=None)
    if account is accounts.TOUCHED and not inspection.reserves:
        owners = [each for each in growing if each.owns_native and each.entries_per_second]
        return max(owners, key=lambda each: each.entries_per_second or 0, default=None)
    return None


def _held(finding: Finding, holding: Holding, inspection: Inspection) -> Finding:
    sites = tuple(sites_around(holding, inspection)[:3])
    finding = replace(held_by(finding, holding), sites=sites)
    if holding.filled:
        per_entry = (finding.per_second or 0) / (holding.entries_per_second or math.inf)
        size = int(max(holding.deep_bytes or 0, per_entry * (holding.length or 0)))
        return replace(finding, verdict="bounded", size=size, ceiling=int(size / holding.filled))
    return replace(finding, verdict="leak", kind="gpu" if finding.kind == "gpu" else "retained")


def _filling(finding: Finding, reserves: list[Reserve]) -> Finding:
    largest = max(reserves, key=lambda reserve: reserve.bytes)
    return replace(
        finding,
        holder=largest.name,
        holder_detail=HolderDetail(largest.type, bytes=largest.bytes, path=largest.path),
        size=sum(reserve.resident_bytes for reserve in reserves),
        ceiling=sum(reserve.bytes for reserve in reserves),
    )
