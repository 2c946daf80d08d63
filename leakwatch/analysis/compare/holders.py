"""Compares what two runs' looks at their heaps have found."""

from __future__ import annotations

from dataclasses import replace

from leakwatch.analysis.compare.changes import (
    changes_between,
    rows_of,
)
from leakwatch.analysis.compare.groups import Member
from leakwatch.model.comparison import Change
from leakwatch.report import Breakdown, Usage, Use


def usage_changes(old: Member, new: Member) -> list[Change]:
    """Between the last looks at the heap, if both runs had one."""
    if not (old.usage and new.usage and _has_holders(old.usage) and _has_holders(new.usage)):
        return []
    return changes_between(rows_of(_data_of(old.usage)), rows_of(_data_of(new.usage)))


def older_changes(old: Breakdown, new: Breakdown) -> list[Change]:
    """Only a worker with much data looks at its heap as its watch begins. If the other run's did
    not, any of its older bytes may have been in each holder."""
    changes = changes_between(rows_of(old.holders or ()), rows_of(new.holders or ()))
    if old.holders is None:
        changes = [replace(it, growth=max(it.growth - old.older_bytes, 0)) for it in changes]
    if new.holders is None:
        changes = [replace(it, growth=min(it.growth + new.older_bytes, 0)) for it in changes]
    return changes


def _has_holders(usage: Usage) -> bool:
    return usage.note is None or any(it.holder for it in _data_of(usage))


def _data_of(usage: Usage) -> list[Use]:
    """The other kinds are rough estimates, and a holder's few sampled lines do not bound it."""
    data = (it for it in usage.uses if not it.kind)
    return [
        replace(it, sites=(replace(it.sites[0], bytes=it.bytes),)) if it.sites else it
        for it in data
    ]
