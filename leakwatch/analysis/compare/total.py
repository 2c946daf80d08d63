"""The whole job on the host: the sum of its processes' peaks, with shared pages counted once.

Their peaks need not have come at one moment. But unlike a sum that is sampled, this one is the same
from run to run, however briefly the workers live.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

from leakwatch.analysis.compare.changes import worth_listing
from leakwatch.analysis.compare.groups import WORKER, Group, Pair
from leakwatch.analysis.compare.host import (
    UNSEEN_BYTES,
    Height,
    heights_of,
    lowered_if_named,
    noise_of,
    peak_changes,
    without_ours,
)
from leakwatch.analysis.oom.account import line_of
from leakwatch.analysis.roster import ALIKE_BYTES
from leakwatch.model.comparison import WHOLE_JOB, Change, Difference

# The roles that multiprocessing's workers have. Those of the last two may be replaced each epoch.
ENV_WORKER, LOADER_WORKER = "env worker", "loader worker"


class _Crowd(NamedTuple):
    """A group in one run, and how many of it there were at once."""

    heights: Sequence[Height]
    count: int  # type: ignore[assignment]

    @property
    def each_bytes(self) -> float:
        own = [
            max(it.counted_bytes - it.parts.shared_bytes, 0) for it in self.heights[: self.count]
        ]
        return sum(own) / max(len(own), 1)

    def copied_beyond(self, other: _Crowd) -> int:
        """What the workers that it has more of have copied of their parent's pages. That is read
        too rarely to be compared, but it is most of what one more forked worker costs."""
        seen = (it.member.process.vitals for it in (*self.heights, *other.heights))
        private = [it.private_bytes for it in seen if it and it.private_bytes]
        is_forked = self.heights and other.heights and self.heights[0].parts.inherited_bytes
        each = median_low(private) - self.each_bytes if private and is_forked else 0
        return round(max(self.count - other.count, 0) * max(each, 0))


def total_difference(pairs: Sequence[Pair]) -> Difference | None:
    """None if each run is one process, or a report is too old to tell what its processes share."""
    before, after = ([pair[side] for pair in pairs] for side in (0, 1))
    olds, news = _crowds(before, after), _crowds(after, before)
    everyone = [height for crowd in (*olds, *news) for height in crowd.heights]
    is_alone = all(sum(it.count for it in crowds) <= 1 for crowds in (olds, news))
    if is_alone or not all(it.peak.breakdown for it in everyone):
        return None
    counted_before, whole_before = _sums(olds, news)
    counted_after, whole_after = _sums(news, olds)
    growth = without_ours(counted_after - counted_before, _our_bytes(news) - _our_bytes(olds))
    changes, noise = [], 0
    for pair, old, new in zip(pairs, olds, news, strict=True):
        changes += _changes(pair, old, new)
        if old.heights and new.heights:
            noise += ALIKE_BYTES * min(old.count, new.count)
        else:
            noise += round(max(it.count * min(it.each_bytes, UNSEEN_BYTES) for it in (old, new)))
    noise += lowered_if_named(noise_of(counted_before), growth, changes)
    return Difference(
        WHOLE_JOB,
        whole_before,
        whole_after,
        growth,
        noise,
        share=growth / max(whole_before, 1),
        not_counted=whole_after - whole_before - growth,
        changes=worth_listing(_joined(changes), growth, noise) * (abs(growth) > noise),
    )


def _crowds(groups: Sequence[Group | None], others: Sequence[Group | None]) -> list[_Crowd]:
    ranks: dict[int | None, list[Group]] = defaultdict(list)
    for group in filter(None, groups):
        ranks[group.key.rank].append(group)
    return [
        _Crowd(heights_of(group, other), _count(group, ranks[group.key.rank]) if group else 0)
        for group, other in zip(groups, others, strict=True)
    ]


def _count(group: Group, of_its_rank: Sequence[Group]) -> int:
    role = group.key.role
    listed = {it.key.role: _listed(it) for it in of_its_rank}
    if role == "main":  # a script's programs follow each other, so the largest stands for them all
        mains = (it for it in of_its_rank if it.key.role == role)
        return _listed(group) * (group is max(mains, key=lambda it: it.highest_bytes))
    parents = (it.process for each in of_its_rank for it in each.members)
    most = max((it.most_workers or 0 for it in parents), default=0) - listed.get(ENV_WORKER, 0)
    if role not in (WORKER, LOADER_WORKER) or most <= 0:
        return _listed(group)
    if WORKER in listed and LOADER_WORKER in listed:  # the first is a helper, such as a manager
        return max(most - 1, 1) if role == LOADER_WORKER else 1
    return most


def _listed(group: Group) -> int:
    """One that has ended may be listed beside the one that replaced it."""
    processes = [it.process for it in group.members]
    return max(sum(it.alive for it in processes), len({(it.node, it.name) for it in processes}))


def _sums(crowds: Sequence[_Crowd], others: Sequence[_Crowd]) -> tuple[int, int]:
    """What counts towards a regression, and that with the mapped files."""
    shared: dict[str | None, int] = defaultdict(int)  # by node
    mapped: dict[str | None, int] = defaultdict(int)
    for height in (it for crowd in crowds for it in crowd.heights):
        node = height.peak.node
        shared[node] = max(shared[node], height.parts.shared_bytes)
        mapped[node] = max(mapped[node], height.parts.mapped_bytes)
    counted = round(sum(it.count * it.each_bytes for it in crowds)) + sum(shared.values())
    counted += sum(map(_Crowd.copied_beyond, crowds, others))
    return counted, counted + sum(mapped.values())


def _our_bytes(crowds: Sequence[_Crowd]) -> int:
    return sum(it.count * each.parts.leakwatch_bytes for it in crowds for each in it.heights[:1])


def _changes(pair: Pair, old: _Crowd, new: _Crowd) -> list[Change]:
    """What changed in each of a group, times their number, and what their number adds."""
    group = pair[1] or pair[0]
    assert group is not None
    highest = [next(iter(it.heights), None) for it in (old, new)]
    both = min(old.count, new.count) if all(highest) else max(old.count, new.count)
    within = [it for it in peak_changes(*highest) if it.kind != "shared"]
    # They need not all be like the highest.
    gain = sum(sign * it.counted_bytes for sign, it in zip((-1, 1), highest, strict=True) if it)
    times = min(max(both * (new.each_bytes - old.each_bytes) / gain, 1), both) if gain else both
    changes = [replace(it, growth=round(it.growth * times)) for it in within]
    if not all(highest) and any(it.site for it in within):
        return changes
    more = new.count - old.count
    size = round(more * (new if more > 0 else old).each_bytes)
    size += new.copied_beyond(old) - old.copied_beyond(new)
    in_number = Change(size, holder=f"{group.name}: {new.count} at once, and {old.count} before")
    return [*changes * all(highest), in_number]


def _joined(changes: Sequence[Change]) -> list[Change]:
    """One line may have grown in every rank."""
    joined: dict[object, Change] = {}
    for change in changes:
        key = (line_of(change.site), change.site == change.site_before) if change.site else None
        first = joined.get(key or change.holder, replace(change, growth=0))
        joined[key or change.holder] = replace(first, growth=first.growth + change.growth)
    return list(joined.values())
