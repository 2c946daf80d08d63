"""One copy of the heap, then as many later looks as it takes to see which holders grow."""

from __future__ import annotations

import atexit
import gc
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from leakwatch.analysis.heap import choice, holders
from leakwatch.analysis.heap.path_nodes import PathNode, build_nodes, look_again
from leakwatch.model.heap import Contents, HeapCopy, Hit, Paths, Seen
from leakwatch.model.readings import KIB, Cycle, Inspection, Line, Moment, Sample
from leakwatch.probes import packages
from leakwatch.probes.devices.jax_arrays import JaxTracer
from leakwatch.probes.heap.one_hold import HAS_GIL
from leakwatch.probes.spare_memory import ROOM_SHARE
from leakwatch.probes.tracer import Tracer
from leakwatch.support.extension import AVAILABLE

if AVAILABLE:
    from leakwatch.analysis.heap.survey import survey
    from leakwatch.probes.heap import paths
    from leakwatch.probes.heap.copy import copy_heap
else:
    from leakwatch.probes.heap.from_modules import ModuleSearch

# Smaller buffers are not checked for pages that are still to be taken.
LEAST_RESERVE_BYTES = 256 * KIB
# The CPU time for counting autograd graphs at one look, in pauses of up to 30 ms.
GRAPH_SECONDS = 0.5
MOST_ARRAYS_ASKED = 64
# A holder with no more parts than this, such as a list in each env, is measured again for each report.
MOST_FOLLOWED_ON = 16


class Inspector:
    """Finds nothing: this is all that is safe on a free-threaded build."""

    type_addresses: Collection[int] = ()  # of the copy's types
    most_bytes = 0  # that a copy may take

    def __init__(self) -> None:
        self.lengths: dict[str, Callable[[], int | None]] = {}  # of the last look's holders, now
        self.old_samples: Mapping[int, Sample] = {}  # from before the last call but one
        self._exit_handlers = atexit._ncallbacks()  # their list is in C, where no copy reaches

    def look(self, first: Moment, now: Moment, conclusive: bool) -> Inspection:
        """`conclusive` says that the blamed lines have allocated since this was made."""
        return Inspection(
            collector_enabled=gc.isenabled() and gc.get_threshold()[0] > 0,
            exit_handlers_grew=atexit._ncallbacks() > self._exit_handlers + 1,
        )


def inspect(
    tracer: Tracer,
    lines: Collection[Line],
    also_others: bool = False,
    room_bytes: int | None = None,
) -> Inspector:
    """Searches for the samples of `lines`. With `also_others`, it notes any other it meets."""
    if AVAILABLE:
        most_bytes = sys.maxsize if room_bytes is None else int(ROOM_SHARE * room_bytes)
        return _CopyInspector(tracer, lines, also_others, most_bytes)
    return _ModuleInspector() if HAS_GIL else Inspector()


def _hits_on_devices(copy: HeapCopy, tracer: Tracer) -> Iterator[Hit]:
    """torch's blocks are known by their own addresses, and JAX's by those of their arrays."""
    yield from (Hit(tensor.data, tensor.node, False) for tensor in copy.device_tensors)
    if isinstance(tracer, JaxTracer):
        kinds = {number for number, kind in enumerate(copy.object_types) if kind.is_unsized}
        nodes = (node for node, number in enumerate(copy.types) if number in kinds)
        yield from (Hit(copy.addresses[node] % 2**48, node, True) for node in nodes)


def _length(ways: list[Paths]) -> int | None:
    ends = [paths.follow(way)[-1] for way in ways]
    lengths = [seen.length for seen in ends if seen and seen.length is not None]
    return sum(lengths) if len(lengths) == len(ways) else None


def _named_cycle(alike: Sequence[Paths]) -> Cycle | None:
    """Only its class is known if the collector has taken them all since the copy."""
    if not alike:
        return None
    kinds = [step.type for step in alike[0].steps]
    is_librarys = all(kind.owner == "library" for kind in kinds)
    package = packages.of_module(kinds[-1].module) if is_librarys else None
    for cycle in alike:
        if all(look := paths.follow(cycle)):
            (root,) = build_nodes(cycle, [Contents() for _ in look], look)
            return Cycle(choice.name_of_cycle(root), package)
    return Cycle(kinds[-1].name, package)


class _CopyInspector(Inspector):
    def __init__(
        self, tracer: Tracer, lines: Collection[Line], also_others: bool, most_bytes: int
    ) -> None:
        super().__init__()
        self._tracer, self._sought = tracer, lines
        self._chosen = None if also_others else lines
        copy, blocks = copy_heap(most_bytes)
        self._samples = tracer.samples(self._chosen, blocks)
        hits = [
            hit
            for hit in (*copy.hits, *_hits_on_devices(copy, tracer))
            if hit.address in self._samples
        ]
        self._survey = survey(replace(copy, hits=hits))
        self.type_addresses = [kind.address for kind in copy.object_types if kind.address]
        self.most_bytes = most_bytes
        del copy
        self._cycle = _named_cycle(self._survey.cycles)
        self._roots = build_nodes(self._survey.paths, self._survey.contents, self._follow())
        self._graphs = [s for s in self._nodes() if s.seen.has_graph and not s.is_one_of_many]
        self._measure_buffers()
        self._graphs = [node for node in self._graphs if node.is_graph]
        for node in self._nodes():
            node.length, node.resident = node.later_length, node.later_resident

    def _nodes(self) -> list[PathNode]:
        return [node for root in self._roots for node in root.below()]

    def _follow(self) -> list[Seen | None]:
        followed = self._survey.paths
        look = paths.follow(followed)
        unsized = [at for at, step in enumerate(followed.steps) if step.type.is_unsized]
        for at in unsized[:MOST_ARRAYS_ASKED]:
            if (seen := look[at]) and (answer := paths.ask_array(followed.leading_to(at))):
                look[at] = replace(seen, buffer_bytes=answer[0], on_device=answer[1])
        return look

    def _measure_buffers(self) -> None:
        deadline = time.thread_time() + GRAPH_SECONDS
        for node in self._graphs:
            path = self._survey.paths.leading_to(node.step)
            if time.thread_time() < deadline and (nodes := paths.count_graph_nodes(path)):
                node.is_graph, node.later_length = True, nodes
        for node in self._nodes():
            size = node.seen.buffer_bytes or 0
            if size >= LEAST_RESERVE_BYTES and not node.seen.on_device:
                node.later_resident = paths.resident_bytes(node.seen.data_address, size)

    def look(self, first: Moment, now: Moment, conclusive: bool) -> Inspection:
        look, found = self._follow(), self._survey
        for root in self._roots:
            look_again(root, look)
        self._measure_buffers()
        live = self._tracer.samples(self._chosen)
        samples = holders.lasting_samples(self._roots, self._samples, live)
        sought = [
            (each, at in found.reached) for at, each in samples.items() if each.line in self._sought
        ]
        # Any program has some garbage. It matters only where names do not explain the samples.
        complete = found.is_whole and not holders.are_accounted_for(sought)
        in_garbage = found.in_garbage & samples.keys() if complete else ()
        holding = holders.find_holders(self._roots, samples, (first, now), conclusive)
        if old := {at: it for at, it in samples.items() if self.old_samples.get(at) == it}:
            of_old = holders.find_holders(self._roots, old, (first, now), conclusive)
            holding = holders.judged_by_age(holding, of_old)
        self.lengths = {
            each.name: partial(_length, list(map(found.paths.leading_to, each.steps)))
            for each in holding
            if each.grew and len(each.steps) <= MOST_FOLLOWED_ON
        }
        return replace(
            super().look(first, now, conclusive),
            blocks=holders.blocks_by_line(samples, in_garbage),
            holders=holding,
            reserves=holders.find_reserves(self._roots),
            has_samples=bool(self._samples),
            complete=complete,
            garbage_types=found.garbage_types if in_garbage else (),
            cycle=self._cycle if complete else None,
            garbage_extensions=found.garbage_extensions if complete else frozenset(),
        )


class _ModuleInspector(Inspector):
    """Without the extension there are no samples, only containers and buffers that grow."""

    def __init__(self) -> None:
        super().__init__()
        self._search = search = ModuleSearch()
        self._roots = build_nodes(
            search.paths, [Contents() for _ in search.paths.steps], search.follow()
        )

    def look(self, first: Moment, now: Moment, conclusive: bool) -> Inspection:
        look = self._search.follow()
        for root in self._roots:
            look_again(root, look)
        grown = [node for root in self._roots for node in root.below() if node.grew]
        for node in grown[: holders.MOST_HOLDERS]:
            node.contents = self._search.contents_of(node.step)
            node.contents.bytes *= (node.length or 1) / (node.later_length or 1)
        found = holders.find_holders(self._roots, {}, (first, now), conclusive)
        return replace(super().look(first, now, conclusive), holders=found)
