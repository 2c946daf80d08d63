"""Counts the pages that several processes have in common once, in the first that has them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from leakwatch.report import Node, Usage, Use

# The rows that come from `Usage.shared`. They are worked out anew by each merge.
SHARED_KINDS = ("mapped", "shared", "inherited")

_Pool = tuple[str | None, str]  # a node and a key


def count_once(entries: Iterable[Usage], nodes: Sequence[Node] = ()) -> tuple[Usage, ...]:
    """It also gives each process its node's limit."""
    entries, limits = list(entries), {each.name: each.limit for each in nodes}
    left = _distinct_bytes(entries)
    return tuple(
        it if it.device else replace(_with_its_part(it, left), limit=limits.get(it.node, it.limit))
        for it in entries
    )


def _distinct_bytes(entries: Iterable[Usage]) -> dict[_Pool, int]:
    """The proportional sizes add up to that, unless processes outside the run have the pages too.
    Even then it is no less than what one process has."""
    proportional, most = Counter[_Pool](), Counter[_Pool]()
    for entry in entries:
        for pool, amount in _by_pool(entry).items():
            most[pool] = max(most[pool], amount)
        for each in entry.shared:
            proportional[entry.node, each.key] += each.proportional_bytes
    return {pool: max(most[pool], proportional[pool]) for pool in most}


def _by_pool(entry: Usage) -> Counter[_Pool]:
    amounts = Counter[_Pool]()
    for each in entry.shared:
        amounts[entry.node, each.key] += each.bytes
    return amounts


def _with_its_part(entry: Usage, left: dict[_Pool, int]) -> Usage:
    shares = {}
    for pool, amount in _by_pool(entry).items():
        shares[pool] = min(amount, left[pool]) / max(amount, 1)
        left[pool] -= min(amount, left[pool])
    amounts: dict[Use, float] = defaultdict(float)
    for each in entry.shared:
        if each.use:
            amounts[each.use] += each.bytes * shares[entry.node, each.key]
    rows = [it for it in entry.uses[:-1] if it.kind not in SHARED_KINDS]
    rows += [
        replace(use, bytes=round(amount), processes=(entry.process,))
        for use, amount in amounts.items()
        if amount >= 1
    ]
    uses = (*sorted(rows, key=lambda use: -use.bytes), *entry.uses[-1:])
    return replace(entry, bytes=sum(use.bytes for use in uses), uses=uses)
