"""One walk, then as many later looks as it takes to see which holders grow."""

from __future__ import annotations

import atexit
import gc
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import objgraph

from leakwatch.probes.holders import choice
from leakwatch.probes.holders.contents import measure
from leakwatch.probes.holders.garbage import find_garbage
from leakwatch.probes.holders.shapes import Shapes
from leakwatch.probes.holders.spots import Spot, measure_again, name_spots, revisit
from leakwatch.probes.holders.walk import Walk
from leakwatch.probes.tracer import Sample, Tracer
from leakwatch.readings import Blocks, Holding, Inspection, Line, Moment, Reserve

MOST_HOLDERS = 16
SEVERAL = 5
# A buffer with more of its pages than this has nothing left to fill.
FILLED = 0.98
_REFILLED_EACH_CYCLE = "stable_baselines3.common.buffers.RolloutBuffer"
_GRAPH_LIBRARIES = ("libtorch_cpu", "libc10")
_NUMBERED_KEY = re.compile(r"\[[^\]]*\d[^\]]*\]")


class Inspector:
    def __init__(self) -> None:
        self._spots: list[Spot] = []
        self._shapes = Shapes()
        self._exit_handlers = atexit._ncallbacks()  # their list is in C, where no walk reaches
        self.found = Inspection()

    def walk(
        self, tracer: Tracer, lines: Collection[Line], also_others: bool = False
    ) -> Iterator[None]:
        """Searches for the samples of `lines`. With `also_others`, it notes any other it meets."""
        chosen = None if also_others else lines
        before = tracer.samples(chosen) if tracer.armed else {}
        walk = Walk(before, lines)
        yield from walk.run()
        after = tracer.samples(chosen) if tracer.armed else {}
        samples = {key: sample for key, sample in before.items() if after.get(key) == sample}
        yield from name_spots(walk, samples, self._spots)
        in_garbage: Collection[int] = ()
        garbage_types: tuple[str, ...] = ()
        extensions: frozenset[str] = frozenset()
        if walk.complete:
            garbage = yield from find_garbage(walk.ids)
            second = Walk({key: samples[key] for key in samples.keys() - walk.hits.keys()}, lines)
            yield from second.visit_all(garbage)
            in_garbage, extensions = second.hits.keys(), _extensions(second)
            garbage_types = tuple(name for name, _ in objgraph.most_common_types(5, garbage))
        self._shapes = walk.shapes
        self.found = Inspection(
            blocks=_blocks(samples, in_garbage),
            has_samples=bool(before),
            complete=walk.complete,
            garbage_types=garbage_types if in_garbage else (),
            garbage_extensions=extensions,
        )

    def look(self, first: Moment, now: Moment, conclusive: bool) -> Iterator[None]:
        """Completes `found`. `conclusive` says that the blamed lines have allocated since the walk."""
        shapes = self._shapes
        yield from measure_again(self._spots, shapes)
        chosen = {spot: None for root in self._spots for spot in choice.holders(root, conclusive)}
        alike: dict[str, list[Spot]] = defaultdict(list)
        for spot in chosen:
            if spot.parent:
                alike[_NUMBERED_KEY.sub("[*]", choice.name_of(spot))].append(spot)
        ranked = sorted(alike.items(), key=lambda item: _importance(item[1]), reverse=True)
        holdings = {
            max(spots, key=lambda spot: spot.hits): (
                _holding(name, spots, first, now, conclusive),
                spots,
            )
            for name, spots in ranked[:MOST_HOLDERS]
        }
        measured = []
        for spot, obj in revisit(self._spots, shapes):
            if spot in holdings:
                holding, spots = holdings.pop(spot)
                contents = measure(obj, shapes, {each.object_id for each in spot.path()[:-1]})
                scale = (holding.length or 1) / (spot.later_length or 1) if len(spots) > 1 else 1
                measured.append(
                    replace(
                        holding,
                        deep_bytes=None if spot.is_graph else round(contents.bytes * scale),
                        entry_types=tuple(contents.entry_types),
                        owns_native=contents.owns_native,
                        has_graph=contents.has_graph,
                        on_device=contents.on_device,
                    )
                )
                yield
        self.found = replace(
            self.found,
            holdings=(*measured, *(holding for holding, _ in holdings.values())),
            reserves=_reserves(self._spots),
            collector_enabled=gc.isenabled() and gc.get_threshold()[0] > 0,
            exit_handlers_grew=atexit._ncallbacks() > self._exit_handlers + 1,
        )


def _extensions(walk: Walk) -> frozenset[str]:
    """The modules and libraries of which a walk met several objects that own native memory."""
    shapes = (walk.shapes[kind] for kind, count in Counter(walk.types).items() if count >= SEVERAL)
    modules = {name.split(".")[-2] for shape in shapes if shape.opaque for name in shape.lineage}
    return frozenset(modules.union(_GRAPH_LIBRARIES if walk.graphs >= SEVERAL else ()))


def _blocks(samples: Mapping[int, Sample], in_garbage: Collection[int]) -> dict[Line, Blocks]:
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


def _importance(spots: list[Spot]) -> tuple[bool, int, int]:
    hits = sum(spot.hits for spot in spots)
    return hits > 2 or any(map(choice.grew, spots)), hits, max(s.later_length or 0 for s in spots)


def _holding(name: str, spots: list[Spot], first: Moment, now: Moment, conclusive: bool) -> Holding:
    """Spots that differ only in an index, such as one list in each of four envs, are one holder."""
    main = max(spots, key=lambda spot: spot.hits)
    shares: Counter[Line] = Counter()
    for spot in spots:
        for below in spot.below():
            shares.update(below.shares)
    length = sum(spot.later_length or 0 for spot in spots)
    added = length - sum(spot.length or 0 for spot in spots)
    grew = any(map(choice.grew, spots))
    is_buffer = main.shape.buffer is not None and not main.is_graph
    has_entries = main.length is not None and not is_buffer
    counts = has_entries and added > 0
    within_cap = main.cap and (main.later_length or 0) <= main.cap
    return Holding(
        name=name if len(spots) > 1 else choice.name_of(main),
        type="autograd graph" if main.is_graph else main.shape.name,
        path=choice.steps_of(main),
        shares=shares,
        length=length if has_entries else None,
        grew=grew or (False if conclusive and main.length is not None else None),
        entries_per_second=added / (now.seconds - first.seconds) if counts else None,
        entries_per_step=added / (now.step - first.step)
        if counts and now.step > first.step
        else None,
        filled=length / sum(spot.cap or 0 for spot in spots) if within_cap else None,
        is_buffer=is_buffer,
        is_chain=main.length is None and choice.starts_chain(main),
        is_library_local=choice.is_library_local(main),
    )


def _reserves(roots: list[Spot]) -> tuple[Reserve, ...]:
    """The buffers that are taking pages, gathered under the object that owns them."""
    owned: dict[Spot, list[Spot]] = defaultdict(list)
    for spot in (spot for root in roots for spot in root.below()):
        if spot.later_resident is not None and spot.later_length:
            owners = [each for each in spot.path()[-3:-1] if each.shape.role == "other"]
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
            named = owner if len(spots) > 1 and not owner.shape.is_users else spots[0]
            reserves.append(
                Reserve(
                    choice.name_of(named),
                    named.shape.name,
                    sum(spot.later_length or 0 for spot in spots),
                    sum(spot.later_resident or 0 for spot in spots),
                    choice.steps_of(named),
                    _REFILLED_EACH_CYCLE in owner.shape.lineage,
                )
            )
    return tuple(reserves)
