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
from leakwatch.analysis.compare.groups import ENV_WORKER, LOADER_WORKER, WORKER, Group, Pair
from leakwatch.analysis.compare.host import Height, growth_in_holes, heights_of, peak_changes
from leakwatch.analysis.compare.noise import (
    MOST_OF_IT,
    UNSEEN_BYTES,
    named_share,
    noise_of,
    without_rough,
)
from leakwatch.analysis.oom.account import line_of
from leakwatch.analysis.roster import ALIKE_BYTES
from leakwatch.model.comparison import WHOLE_JOB, Change, Difference


class _Crowd(NamedTuple):
    """A group in one run, and how many of it there were at once."""

    heights: Sequence[Height]
    at_once: int

    @property
    def each_bytes(self) -> float:
        own = [
            max(it.counted_bytes - it.parts.shared_bytes, 0) for it in self.heights[: self.at_once]
        ]
        return sum(own) / max(len(own), 1)

    def copied_beyond(self, other: _Crowd) -> int:
        """What the workers that it has more of have copied of their parent's pages. That is read
        too rarely to be compared, but it is most of what one more forked worker costs."""
        seen = (it.member.process.vitals for it in (*self.heights, *other.heights))
        private = [it.private_bytes for it in seen if it and it.private_bytes]
        is_forked = self.heights and other.heights and self.heights[0].parts.inherited_bytes
        each = median_low(private) - self.each_bytes if private and is_forked else 0
        return round(max(self.at_once - other.at_once, 0) * max(each, 0))


def total_difference(pairs: Sequence[Pair]) -> Difference | None:
    """None if each run is one process, or a report is too old to tell what its processes share."""
    before, after = ([pair[side] for pair in pairs] for side in (0, 1))
    olds, news = _crowds(before, after), _crowds(after, before)
    everyone = [height for crowd in (*olds, *news) for height in crowd.heights]
    is_alone = all(sum(it.at_once for it in crowds) <= 1 for crowds in (olds, news))
    if is_alone or not all(it.peak.breakdown for it in everyone):
        return None
    counted_before, whole_before = _sums(olds, news)
    counted_after, whole_after = _sums(news, olds)
    crowds = list(zip(olds, news, strict=True))
    growth = counted_after - counted_before - sum(_in_holes(*each) for each in crowds)
    growth = without_rough(growth, _rough_bytes(news) - _rough_bytes(olds))
    changes = [it for pair, each in zip(pairs, crowds, strict=True) for it in _changes(pair, *each)]
    noise = sum(_noise_of_crowd(*each) for each in crowds)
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


def _in_holes(old: _Crowd, new: _Crowd) -> int:
    if not (old.heights and new.heights):
        return 0
    highest = old.heights[0], new.heights[0]
    each = growth_in_holes(*highest, peak_changes(*highest))
    both = min(old.at_once, new.at_once)
    # The others' holes are not known to have hidden anything.
    most = max(round(both * (new.each_bytes - old.each_bytes)), 0)
    return min(each * both, most) if each > 0 else each * min(both, 1)


def _noise_of_crowd(old: _Crowd, new: _Crowd) -> int:
    if not (old.heights and new.heights):
        return round(max(it.at_once * min(it.each_bytes, UNSEEN_BYTES) for it in (old, new)))
    before, after = old.heights[0], new.heights[0]
    each = noise_of(before.peak.bytes - before.parts.mapped_bytes)
    gain = after.counted_bytes - before.counted_bytes
    is_named = named_share(peak_changes(before, after), gain) > MOST_OF_IT
    return min(old.at_once, new.at_once) * (
        min(each, ALIKE_BYTES) if is_named and new.at_once > 1 else each
    )


def _crowds(groups: Sequence[Group | None], others: Sequence[Group | None]) -> list[_Crowd]:
    ranks: dict[int | None, list[Group]] = defaultdict(list)
    for group in filter(None, groups):
        ranks[group.key.rank].append(group)
    has_loader = any(it and it.key.role == LOADER_WORKER for it in (*groups, *others))
    return [
        _Crowd(
            heights_of(group, other),
            _count(group, ranks[group.key.rank], has_loader) if group else 0,
        )
        for group, other in zip(groups, others, strict=True)
    ]


def _count(group: Group, of_its_rank: Sequence[Group], has_loader: bool) -> int:
    """It must not depend on which brief workers this run happened to see."""
    role = group.key.role
    listed = {it.key.role: _listed(it) for it in of_its_rank}
    if role == "main":  # a script's programs follow each other, so the largest stands for them all
        mains = (it for it in of_its_rank if it.key.role == role)
        return _listed(group) * (group is max(mains, key=lambda it: it.highest_bytes))
    parents = (it.process for each in of_its_rank for it in each.members)
    most = max((it.most_workers or 0 for it in parents), default=0) - listed.get(ENV_WORKER, 0)
    if role not in (WORKER, LOADER_WORKER) or most <= 0:
        return _listed(group)
    return 1 if role == WORKER and has_loader else most  # the one is a helper, such as a manager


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
    counted = round(sum(it.at_once * it.each_bytes for it in crowds)) + sum(shared.values())
    counted += sum(map(_Crowd.copied_beyond, crowds, others))
    return counted, counted + sum(mapped.values())


def _rough_bytes(crowds: Sequence[_Crowd]) -> int:
    return sum(it.at_once * each.rough_bytes for it in crowds for each in it.heights[:1])


def _changes(pair: Pair, old: _Crowd, new: _Crowd) -> list[Change]:
    """What changed in each of a group, times their number, and what their number adds."""
    group = pair[1] or pair[0]
    assert group is not None
    highest = [next(iter(it.heights), None) for it in (old, new)]
    both = min(old.at_once, new.at_once) if all(highest) else max(old.at_once, new.at_once)
    within = [it for it in peak_changes(*highest) if it.kind != "shared"]
    # They need not all be like the highest.
    gain = sum(sign * it.counted_bytes for sign, it in zip((-1, 1), highest, strict=True) if it)
    times = min(max(both * (new.each_bytes - old.each_bytes) / gain, 1), both) if gain else both
    changes = [replace(it, growth=round(it.growth * times)) for it in within]
    if not all(highest) and any(it.site for it in within):
        return changes
    more = new.at_once - old.at_once
    size = round(more * (new if more > 0 else old).each_bytes)
    size += new.copied_beyond(old) - old.copied_beyond(new)
    in_number = Change(
        size, holder=f"{group.name}: {new.at_once} at once, and {old.at_once} before"
    )
    return [*changes * all(highest), in_number]


def _joined(changes: Sequence[Change]) -> list[Change]:
    """One line may have grown in every rank."""
    joined: dict[object, Change] = {}
    for change in changes:
        key = (line_of(change.site), change.site == change.site_before) if change.site else None
        first = joined.get(key or change.holder, replace(change, growth=0))
        joined[key or change.holder] = replace(first, growth=first.growth + change.growth)
    return list(joined.values())
