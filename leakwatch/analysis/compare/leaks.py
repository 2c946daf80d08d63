"""Matches the leaks of two runs, and tells which are new."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from leakwatch.analysis.compare.groups import Group, Pair
from leakwatch.analysis.compare.lines import match_lines
from leakwatch.model.comparison import LeakChange
from leakwatch.report import COUNTED_KINDS, Finding

# Growth that one run has not explained may be the other's leak if it is this share of that, or more.
LEAST_ALIKE_SHARE = 0.5

_Leak = tuple[Finding, ...]  # one in each process that has it


def leak_changes(pairs: Sequence[Pair]) -> tuple[LeakChange, ...]:
    """A leak is the same one in whichever process it was found, since that is partly chance."""
    olds, news = (_fold(pair[side] for pair in pairs) for side in (0, 1))
    changes = []
    for new in filter(_is_leak, news):
        if old := _same(new, olds):
            changes.append(LeakChange("both" if _is_leak(old) else "unclear", old, new))
        else:
            changes.append(LeakChange("unclear" if _rose_too(new, pairs, 0) else "new", (), new))
    matched = [it.before for it in changes]
    for old in filter(_is_leak, olds):
        if old not in matched:
            later = _same(old, news) or ()
            is_gone = not (later or _rose_too(old, pairs, 1))
            changes.append(LeakChange("gone" if is_gone else "unclear", old, later))
    return tuple(sorted(changes, key=lambda it: it.state != "new"))


def _fold(groups: Iterable[Group | None]) -> list[_Leak]:
    """Leaks, and growth that was too young for a verdict."""
    alike: dict[object, _Leak] = {}
    for member in (it for group in groups if group for it in group.members):
        for finding in member.findings:
            if finding.verdict != "bounded":
                key = finding.verdict, finding.kind, finding.place[2:], finding.holder
                alike[key] = (*alike.get(key, ()), finding)
    return list(alike.values())


def _is_leak(leak: _Leak) -> bool:
    return leak[0].verdict == "leak"


def _same(leak: _Leak, others: Sequence[_Leak]) -> _Leak | None:
    """Its kind may differ, as one run may have had the time to find a holder and the other not."""
    first = leak[0]
    others = sorted((it for it in others if _resource(it[0]) == _resource(first)), key=_is_leak)
    by_holder = (it for it in reversed(others) if first.holder and it[0].holder == first.holder)
    by_line = (it for it in reversed(others) if match_lines(it[0].sites[:2], first.sites[:2]))
    unnamed = (
        it
        for it in reversed(others)
        if not all(each.sites or each.holder for each in (it[0], first))
        if _has_alike_rate(it[0], first)
    )
    return next(by_holder, None) or next(by_line, None) or next(unnamed, None)


def _resource(finding: Finding) -> str:
    return finding.kind if finding.kind in (*COUNTED_KINDS, "gpu") else "memory"


def _has_alike_rate(one: Finding, other: Finding) -> bool:
    has_steps = one.per_step and other.per_step
    low, high = sorted((it.per_step if has_steps else it.per_second) or 0 for it in (one, other))
    return low >= LEAST_ALIKE_SHARE * high


def _rose_too(leak: _Leak, pairs: Sequence[Pair], other_side: int) -> bool:
    """Whether the other run ended with the same processes still rising, by about as much."""
    for pair in pairs:
        own, other = pair[1 - other_side], pair[other_side]
        leaking = [it for it in own.members if leak[0] in it.findings] if own else []
        if leaking and other and _resource(leak[0]) == "memory":
            gained = max(leaking[0].process.gained_bytes or 0, leak[0].size or 0)
            rising = (it.process.gained_bytes or 0 for it in other.members if it.process.rising)
            return max(rising, default=-1) >= LEAST_ALIKE_SHARE * gained
    return False
