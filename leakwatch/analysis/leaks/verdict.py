"""The one place that decides what is a leak, when it is confirmed, and what a process's verdict is."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from leakwatch.analysis.leaks.blame import sites_of
from leakwatch.analysis.leaks.causes import describe, recognise
from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.metrics import LARGE_BYTES, LARGE_SHARE, LEAST_BYTES
from leakwatch.analysis.leaks.series import RECENT_SECONDS
from leakwatch.libraries import LIBRARIES
from leakwatch.model.readings import COMPILING, MIB, ORDINARY, Holder, Moment
from leakwatch.report import COUNTED_KINDS, Finding, HolderDetail, OutOfMemory, Verdict, worst

# Growth that comes with the steps is suspected after this long, which leaves as long again to
# explain it within half a minute.
SUSPECT_SECONDS = 15.0
# A leak is confirmed once it has outlasted warm-up both in time and in cycles, or else this long.
CONFIRM_WITHOUT_CYCLES_SECONDS = 300.0
# Weights can take this long to reach a device from a slow disk or a hub.
LOADING_WEIGHTS_SECONDS = 1800.0
# Bounded growth that is smaller than this cannot be why a run dies.
LEAST_BOUNDED_BYTES = 24 * MIB
# CPython makes a full collection once the old generation has gained this share of its objects.
FULL_COLLECTION_SHARE = 0.25

MAY_BE_LOADING = " No step passed while it grew, so this may only be loading."
LEVELLED = "This grew, and has since stayed level while the work went on."
_ROLLOUT_TYPES = {name for library in LIBRARIES for name in library.rollout_types}
_ROLLOUT_NAMES = {name.rpartition(".")[2] for name in _ROLLOUT_TYPES}


def has_lasted(growth: Growth) -> bool:
    """Whether growth has outlasted warm-up. Without steps it must last longer, as it is often loading."""
    if growth.recurrences >= ORDINARY.recurrences:
        return growth.is_final or growth.seconds >= SUSPECT_SECONDS
    return growth.seconds >= ORDINARY.seconds


def _is_past_settling(evidence: Evidence) -> bool:
    """Holes and peaks rise for minutes in healthy runs, as ever rarer batches set a record. With no
    container to blame, they are a leak once they have outlasted that, or have taken much."""
    growth = evidence.growth
    is_large = growth.amount >= LARGE_SHARE * evidence.process_bytes
    has_recurred = growth.recurrences >= COMPILING.recurrences
    return growth.seconds >= (
        ORDINARY.seconds if is_large and has_recurred else CONFIRM_WITHOUT_CYCLES_SECONDS
    )


def is_loading_weights(growth: Growth, model_ran_at: float) -> bool:
    """Whether a device's growth may be loading: no step passes, and no model has run lately."""
    is_idle = not growth.recurrences and model_ran_at < growth.end.seconds - growth.seconds / 2
    return is_idle and growth.seconds < LOADING_WEIGHTS_SECONDS


def decide(evidence: Evidence) -> Finding | None:
    """The finding that the evidence supports, or None if only more time can tell."""
    growth, holder, known = evidence.growth, evidence.holder, recognise(evidence)
    if _may_be_rollout(evidence) and not known.has_an_end:
        return None
    finding = Finding(
        verdict="leak",
        kind=known.kind or evidence.kind,
        per_second=growth.per_second,
        per_step=growth.per_step,
        size=int(growth.amount),
        explains=evidence.explains,
        sites=sites_of(evidence),
        holder=holder.name if holder else None,
        holder_detail=_detail(holder, evidence) if holder else None,
        other_holders=evidence.other_holders,
    )
    if bounded := _bounded(finding, evidence, known.ceiling_bytes):
        evidence = replace(evidence, kind=bounded.kind)
        known = known if known.ceiling_bytes else recognise(evidence)
        return describe(
            replace(bounded, verdict="bounded", confidence="confirmed"), known, evidence
        )
    if not ((has_lasted(growth) or known.has_an_end) and _could_be_leak(evidence)):
        return None
    if evidence.kind == "filling":  # pages fill, and no ceiling is known
        evidence = replace(evidence, kind="retained" if holder else "unexplained")
    is_pool = evidence.sites and not (evidence.lines or evidence.is_of_peaks)
    if evidence.kind == "unexplained" and is_pool:
        evidence = replace(evidence, kind="native")
    known = recognise(evidence)
    finding = replace(finding, kind=known.kind or evidence.kind)
    finding = describe(finding, known, evidence)
    may_settle = evidence.is_of_peaks or (evidence.kind == "allocator" and not holder)
    if known.has_an_end or (may_settle and not _is_past_settling(evidence)):
        return undecided(finding)
    return replace(finding, cause=f"{finding.cause}{'' if growth.recurrences else MAY_BE_LOADING}")


def _bounded(finding: Finding, evidence: Evidence, known_ceiling: int | None) -> Finding | None:
    """The finding with its ceiling, or None if no ceiling is known or the growth has passed it."""
    growth, holder, reserves = evidence.growth, evidence.holder, evidence.reserves
    if holder and holder.filled and finding.kind not in (*COUNTED_KINDS, "shared"):
        size = max(holder.deep_bytes or 0, int(_estimated_native_bytes(holder, evidence) or 0))
        full = int(size / holder.filled)
        # A buffer's size was chosen for it to fill. A cache's that is far out of reach limits nothing.
        is_limit = holder.type != "_lru_cache_wrapper" or full < evidence.limit_bytes
        return replace(_filling(finding), size=size, ceiling=full) if is_limit else None
    if evidence.is_height:
        return replace(finding, per_second=None, explains=None)
    if finding.kind == "garbage" and (ceiling := _garbage_at_next_collection(evidence)):
        return replace(finding, ceiling=ceiling)
    if reserves:
        largest = max(reserves, key=lambda reserve: reserve.bytes)
        return replace(
            finding,
            holder=largest.name,
            holder_detail=HolderDetail(largest.type, bytes=largest.bytes, path=largest.path),
            size=sum(reserve.resident_bytes for reserve in reserves),
            ceiling=sum(reserve.bytes for reserve in reserves),
        )
    if known_ceiling and growth.amount < known_ceiling:
        return replace(_filling(finding), ceiling=known_ceiling)
    if evidence.room_bytes or finding.kind == "copy_on_write":
        return replace(finding, ceiling=int(growth.amount + evidence.room_bytes))
    return None


def _garbage_at_next_collection(evidence: Evidence) -> int | None:
    """How much there will be when the collector takes it, or None if that is late enough to matter."""
    seen = evidence.inspection
    if not (seen.collector_enabled and 0 < seen.garbage_share < FULL_COLLECTION_SHARE):
        return None
    so_far = max(evidence.growth.amount, evidence.process_gain)  # some is older than the growth
    ceiling = so_far * FULL_COLLECTION_SHARE / seen.garbage_share
    return round(ceiling) if ceiling < LARGE_SHARE * evidence.process_bytes else None


def _filling(finding: Finding) -> Finding:
    """Changes the kind to "filling", unless it names a resource other than the host's memory."""
    is_other = finding.kind in (*COUNTED_KINDS, "gpu", "shared")
    return finding if is_other else replace(finding, kind="filling")


def _could_be_leak(evidence: Evidence) -> bool:
    if not evidence.growth.is_clear:  # young collections make garbage rise unevenly
        return evidence.kind == "garbage"
    if evidence.kind == "filling" and not evidence.holder:
        return evidence.growth.amount >= LARGE_BYTES
    if evidence.lines or evidence.kind in COUNTED_KINDS:
        return True
    # Pages of files and of shared memory also grow as libraries load and workers start.
    return evidence.kind not in ("mapped", "shared") and evidence.growth.amount >= LEAST_BYTES


def _may_be_rollout(evidence: Evidence) -> bool:
    """Whether a library may still be gathering a rollout or evaluation outputs, to release them later."""
    holder, growth = evidence.holder, evidence.growth
    gathers = any(_ROLLOUT_TYPES.intersection(each.owner_types) for each in evidence.reserves)
    if holder and not holder.filled:
        gathers = (
            holder.is_library_local
            or not _ROLLOUT_TYPES.isdisjoint(holder.entry_types)
            or any(kind in _ROLLOUT_NAMES for _, kind in holder.path)
        )
    cycles = growth.end.cycle - growth.start.cycle
    return gathers and cycles < 2 and growth.seconds < SUSPECT_SECONDS + ORDINARY.seconds


def _estimated_native_bytes(holder: Holder, evidence: Evidence) -> float | None:
    """The memory of a holder that the heap copy cannot see: its length times the growth per entry."""
    growth = evidence.growth
    if not (holder.owns_native or not evidence.lines) or not holder.entries_per_second:
        return None
    if growth.per_step and holder.entries_per_step:
        return growth.per_step / holder.entries_per_step * (holder.length or 0)
    return growth.per_second / holder.entries_per_second * (holder.length or 0)


def _size(holder: Holder, evidence: Evidence) -> int | None:
    """The bytes that only this holder keeps alive. The estimate is capped at the process's gain,
    since older entries may be smaller than the new ones."""
    if holder.deep_bytes is None or holder.is_opaque or evidence.kind in COUNTED_KINDS:
        return None
    own = holder.deep_bytes - holder.shared_bytes
    if evidence.kind == "allocator":
        return own
    own = max(own, min(holder.deep_bytes, round(evidence.growth.amount)))  # shared with its like
    # If no entry was added during the inspection, use the growth that was traced to the holder.
    estimated = (
        _estimated_native_bytes(holder, evidence) or evidence.growth.amount * holder.owns_native
    )
    estimated *= own / max(holder.deep_bytes, 1)
    return round(min(max(own, min(estimated, evidence.process_gain)), evidence.process_bytes))


def _detail(holder: Holder, evidence: Evidence) -> HolderDetail:
    return HolderDetail(
        holder.type,
        holder.length,
        holder.entries_per_step,
        holder.entries_per_second,
        _size(holder, evidence),
        holder.path,
    )


def confirmed_if_old(finding: Finding, start: Moment, end: Moment) -> Finding:
    """Confirms a finding that grew long enough from `start` to `end`. A partial first cycle is ignored."""
    seconds, cycles = end.seconds - start.seconds, end.cycle - start.cycle
    needed = ORDINARY.seconds if cycles > ORDINARY.recurrences else CONFIRM_WITHOUT_CYCLES_SECONDS
    return confirmed(finding) if seconds >= needed and finding.verdict != "undecided" else finding


def confirmed(finding: Finding) -> Finding:
    return replace(finding, confidence="confirmed")


def undecided(finding: Finding) -> Finding:
    """For growth whose cause is known, but not whether it ends in time."""
    return replace(finding, verdict="undecided", confidence="suspected")


def levelled(finding: Finding) -> Finding:
    """Turns growth that levelled off while the same work went on into bounded growth."""
    if finding.verdict == "bounded":
        return finding
    finding = replace(finding, verdict="bounded", confidence="confirmed", ceiling=finding.size)
    if finding.kind in ("garbage", "allocator"):  # these still take the room, and have the same fix
        return finding
    return replace(
        _filling(finding),
        cause=LEVELLED,
        fix="Nothing, if it fits.",
        package=None,
        link=None,
        lost=None,
    )


def leak_that_filled(found: OutOfMemory) -> Finding | None:
    """The leak that filled a device, known from its floor at each step however few steps there were."""
    use = max(found.uses, key=lambda use: use.leaked or 0, default=None)
    if found.why != "leak" or not (use and use.leaked):
        return None
    return Finding(
        verdict="leak",
        kind="gpu",
        pid=found.pid,
        process=found.process,
        node=found.node,
        size=use.leaked,
        sites=use.sites,
        holder=use.holder,
        cause=found.cause,
        fix=found.fix,
        device=found.device,
    )


def is_worth_reporting(finding: Finding) -> bool:
    return (
        finding.verdict == "leak" or (finding.ceiling or finding.size or 0) >= LEAST_BOUNDED_BYTES
    )


def with_devices(host: Verdict, devices: Collection[Verdict]) -> Verdict:
    """A process is stable only if each of its devices is."""
    found = worst([host, *devices])
    return "undecided" if found == "stable" and "undecided" in (host, *devices) else found


def unless_rising(found: Verdict, is_rising: bool) -> Verdict:
    """There is no all-clear while memory rises with no end in sight."""
    return "undecided" if is_rising and found != "leak" else found


def of_process(findings: Iterable[Finding], is_rising: bool, start: Moment, now: Moment) -> Verdict:
    """A process is stable once it has been seen to work, and nothing grows."""
    seconds, steps = now.seconds - start.seconds, now.step - start.step
    has_few_steps = now.step and steps <= ORDINARY.recurrences
    is_early = seconds < (CONFIRM_WITHOUT_CYCLES_SECONDS if has_few_steps else RECENT_SECONDS)
    verdicts = [each.verdict for each in findings]
    found = worst(["undecided" if is_early else "stable", *verdicts])
    return unless_rising(found, is_rising or "undecided" in verdicts)
