"""Compares two runs, and decides whether the later one is a regression."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from leakwatch.analysis.compare import devices, host
from leakwatch.analysis.compare.groups import Group, Pair, groups_of, pair_groups
from leakwatch.analysis.compare.leaks import leak_changes
from leakwatch.analysis.compare.obstacles import find_obstacle
from leakwatch.analysis.compare.old_reports import on_equal_terms
from leakwatch.analysis.compare.total import total_difference
from leakwatch.model.comparison import WHOLE_JOB, Allowance, Comparison, Difference
from leakwatch.report import Report


def compare(before: Report, after: Report, allowance: Allowance | None = None) -> Comparison:
    """With no `allowance`, no peak fails. A new leak and running out of memory always do."""
    old, new, notes = on_equal_terms(before, after)
    pairs = pair_groups(groups_of(old), groups_of(new))
    peaks = [replace(it, fails=_fails(it, allowance)) for it in _peaks(pairs)]
    leaks = leak_changes(pairs)
    death = None if before.out_of_memory else after.out_of_memory
    is_worse = death or any(it.fails for it in peaks) or any(it.state == "new" for it in leaks)
    found = Comparison(
        verdict="regression" if is_worse else "pass",
        fail_over=allowance,
        out_of_memory=death,
        peaks=tuple(sorted(peaks, key=_worst_first)),
        levels=tuple(sorted(_levels(pairs), key=_worst_first)),
        leaks=leaks,
        notes=(*notes, *_notes(old, new)),
    )
    if (obstacle := find_obstacle(before, after)) is None:
        return found
    if obstacle.sure_verdict == found.verdict:
        return replace(found, notes=(f"{obstacle.why[0].upper()}{obstacle.why[1:]}.", *found.notes))
    return Comparison(verdict="incomparable", why_incomparable=obstacle.why, fail_over=allowance)


def _peaks(pairs: Sequence[Pair]) -> Iterator[Difference]:
    for before, after in pairs:
        name = _name(before, after)
        old = next(iter(host.heights_of(before, after)), None)
        new = next(iter(host.heights_of(after, before)), None)
        if old or new:
            yield host.peak_difference(name, old, new)
        for pair in devices.pair_devices(before, after):
            yield devices.peak_difference(name, *pair)
    if total := total_difference(pairs):
        yield total


def _levels(pairs: Sequence[Pair]) -> Iterator[Difference]:
    for before, after in pairs:
        if before and after:
            on_devices = devices.pair_devices(before, after)
            found = [devices.level_difference(after.name, *pair) for pair in on_devices]
            yield from filter(None, [host.level_difference(after.name, before, after), *found])


def _name(*pair: Group | None) -> str:
    return next(it.name for it in reversed(pair) if it)


def _fails(peak: Difference, allowance: Allowance | None) -> bool:
    if allowance is None or peak.growth <= peak.noise:
        return False
    if allowance.share is None:
        return peak.growth > (allowance.bytes or 0)
    # A new process has no size to take a share of. On the host it counts in the whole job's.
    return bool(peak.device) if peak.share is None else peak.share > allowance.share


def _worst_first(it: Difference) -> tuple[bool, bool, bool, int]:
    """A process says more than the whole job does. What has not changed stays in the run's order."""
    return not it.fails, it.is_noise, it.process == WHOLE_JOB, 0 if it.is_noise else -it.growth


def _ended_rising(report: Report) -> bool:
    return report.verdict == "undecided" and any(it.alive and it.rising for it in report.processes)


def _versions(report: Report) -> dict[str, str]:
    python = {"Python": report.python} if report.python else {}
    return python | {each.name: each.version for each in report.packages}


def _notes(before: Report, after: Report) -> Iterator[str]:
    if before == after:
        yield "A and B are the same run."
    if before.step and after.step and before.step != after.step:
        yield f"A made {before.step:,} steps, and B made {after.step:,}."
    old, new = _versions(before), _versions(after)
    if changed := [f"{it} {old[it]} to {new[it]}" for it in old if new.get(it, old[it]) != old[it]]:
        yield f"These versions changed: {', '.join(changed)}."
    if _ended_rising(after) and not _ended_rising(before):
        yield "B's memory was still rising at its end, and it was too short to tell if that is a leak."
    for name, report in zip("AB", (before, after), strict=True):
        if all(it.watched == "outside" for it in report.processes):
            yield (
                f"{name} was watched only from outside, so it has no lines. "
                "Install leakwatch in the Python that trains."
            )
    mains = [next((it for it in report.peaks if not it.device), None) for report in (before, after)]
    for name, peak in zip("AB", mains, strict=True):
        if peak and peak.breakdown and peak.time is None:
            yield (
                f"{name}'s peak came before its watch began, so it has no lines, and it hides any lower "
                "one in training. `leakwatch run` watches from the start."
            )
