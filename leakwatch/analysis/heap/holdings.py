"""From the spots and the samples to what the diagnosis needs: holders, buffers and each line's blocks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from leakwatch.analysis.heap import choice
from leakwatch.analysis.heap.spots import Spot
from leakwatch.readings import Blocks, Holding, Line, Moment, Reserve, Sample

MOST_HOLDERS = 16
# A buffer with more of its pages than this has nothing left to fill.
FILLED = 0.98
_REFILLED_EACH_CYCLE = "stable_baselines3.common.buffers.RolloutBuffer"
_NUMBERED_KEY = re.compile(r"\[[^\]]*\d[^\]]*\]")


def lasting_samples(
    roots: list[Spot], then: Mapping[int, Sample], now: Mapping[int, Sample]
) -> dict[int, Sample]:
    """Those that are still alive, and those of a buffer that a longer one has replaced."""
    grown = (
        spot for root in roots for spot in root.below() if spot.grew and spot.seen.buffer_bytes
    )
    replaced = {
        address for spot in grown for below in spot.below() for address in below.contents.samples
    }
    return {
        address: sample
        for address, sample in then.items()
        if now.get(address) == sample or address in replaced
    }


def are_accounted_for(samples: Collection[tuple[Sample, bool]]) -> bool:
    """Whether names lead to a third of each line's objects. The rest are their inner parts.

    Each sample comes with whether a name leads to it.
    """
    balance: dict[Line, float] = defaultdict(float)
    for sample, is_reached in samples:
        if sample.is_object or sample.may_be_owned:
            balance[sample.line] += (2.0 if is_reached else -1.0) * sample.bytes
    total = sum(sample.bytes for sample, _ in samples)
    return all(amount > -total / 50 for amount in balance.values())


def blocks_by_line(
    samples: Mapping[int, Sample], in_garbage: Collection[int]
) -> dict[Line, Blocks]:
    sums: dict[Line, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    compiled: dict[Line, float] = defaultdict(float)  # above zero if that is most of a line's bytes
    for sample in samples.values():
        compiled[sample.line] += sample.bytes if sample.is_compilers else -sample.bytes
    for address, sample in samples.items():
        sums[sample.line][0 if sample.is_object else 1] += sample.bytes
        # The cycles that a first call's compilation left say nothing about later calls.
        if address in in_garbage and (not sample.is_compilers or compiled[sample.line] > 0):
            sums[sample.line][2] += sample.bytes
    return {line: Blocks(*amounts) for line, amounts in sums.items()}


def find_holdings(
    roots: list[Spot],
    samples: Mapping[int, Sample],
    between: tuple[Moment, Moment],
    conclusive: bool,
) -> tuple[Holding, ...]:
    """`conclusive` says that the blamed lines have allocated between the two looks."""
    alike: dict[str, list[Spot]] = defaultdict(list)
    for root in roots:
        for spot in choice.holders(root, conclusive):
            alike[_NUMBERED_KEY.sub("[*]", choice.name_of(spot))].append(spot)
    ranked = sorted(alike.items(), key=lambda item: _importance(item[1]), reverse=True)
    return tuple(
        _holding(name, spots, samples, between, conclusive) for name, spots in ranked[:MOST_HOLDERS]
    )


def _importance(spots: list[Spot]) -> tuple[bool, int, int]:
    hits = sum(spot.hits for spot in spots)
    return hits > 2 or any(map(choice.grew, spots)), hits, max(s.later_length or 0 for s in spots)


def _holding(
    name: str,
    spots: list[Spot],
    samples: Mapping[int, Sample],
    between: tuple[Moment, Moment],
    conclusive: bool,
) -> Holding:
    """Spots that differ only in an index, such as one list in each of four envs, are one holder."""
    main, (first, now) = max(spots, key=lambda spot: spot.hits), between
    beneath = [below for spot in spots for below in spot.below()]
    shares: dict[Line, float] = defaultdict(float)
    for address in (address for below in beneath for address in below.contents.samples):
        if sample := samples.get(address):
            shares[sample.line] += sample.bytes
    length = sum(spot.later_length or 0 for spot in spots)
    added = length - sum(spot.length or 0 for spot in spots)
    grew = any(map(choice.grew, spots))
    is_buffer = main.seen.buffer_bytes is not None and not main.is_graph
    has_entries = main.length is not None and not is_buffer
    counts = has_entries and added > 0
    within_cap = main.cap and (main.later_length or 0) <= main.cap
    return Holding(
        name=name if len(spots) > 1 else choice.name_of(main),
        type="autograd graph" if main.is_graph else main.type.name,
        path=choice.steps_of(main),
        shares=dict(shares),
        length=length if has_entries else None,
        grew=grew or (False if conclusive and main.length is not None else None),
        entries_per_second=added / (now.seconds - first.seconds)
        if counts and now.seconds > first.seconds
        else None,
        entries_per_step=added / (now.step - first.step)
        if counts and now.step > first.step
        else None,
        deep_bytes=None if main.is_graph else round(sum(map(_bytes_now, spots))),
        filled=length / sum(spot.cap or 0 for spot in spots) if within_cap else None,
        entry_types=main.contents.entry_types,
        owns_native=main.contents.owns_native,
        is_buffer=is_buffer,
        is_chain=main.length is None and choice.starts_chain(main),
        is_library_local=choice.is_library_local(main),
        has_graph=main.contents.has_graph,
        on_device=main.contents.on_device or any(below.seen.on_device for below in beneath),
    )


def _bytes_now(spot: Spot) -> float:
    """Its size in the copy, in proportion to its length since."""
    asked = [each.seen.buffer_bytes or 0 for each in spot.below() if each.type.is_unsized]
    size = spot.contents.bytes + spot.contents.unsized_arrays * sum(asked) / max(len(asked), 1)
    return size * (spot.later_length or 0) / spot.length if spot.length else size


def find_reserves(roots: list[Spot]) -> tuple[Reserve, ...]:
    """The buffers that are taking pages, gathered under the object that owns them."""
    owned: dict[Spot, list[Spot]] = defaultdict(list)
    for spot in (spot for root in roots for spot in root.below()):
        if spot.later_resident is not None and spot.later_length:
            owners = [each for each in spot.path()[-3:-1] if each.type.role == "other"]
            owned[owners[-1] if owners else spot].append(spot)

    def unfilled(spot: Spot) -> bool:
        return (spot.later_resident or 0) < FILLED * (spot.later_length or 0)

    def filling(spot: Spot) -> bool:
        return spot.resident is not None and (spot.later_resident or 0) > spot.resident

    # Pages can be taken 2 MiB at a time, so that none is between two looks.
    test = filling if any(filling(s) for spots in owned.values() for s in spots) else unfilled
    reserves = []
    for owner, spots in owned.items():
        if any(test(spot) and spot.later_resident for spot in spots):
            spots = [spot for spot in spots if unfilled(spot) or filling(spot)]
            named = owner if len(spots) > 1 and owner.type.owner != "user" else spots[0]
            reserves.append(
                Reserve(
                    choice.name_of(named),
                    named.type.name,
                    sum(spot.later_length or 0 for spot in spots),
                    sum(spot.later_resident or 0 for spot in spots),
                    choice.steps_of(named),
                    _REFILLED_EACH_CYCLE in owner.type.lineage,
                )
            )
    return tuple(reserves)
