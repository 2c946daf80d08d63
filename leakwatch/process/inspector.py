"""What holds a leak: one search for its samples, then as many looks as it takes to see what grows."""

from __future__ import annotations

import atexit
import gc
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from leakwatch.analysis.heap import choice, holders
from leakwatch.analysis.heap.keepers import native_holders
from leakwatch.analysis.heap.path_nodes import all_nodes, build_nodes
from leakwatch.model.heap import Contents, Paths, Survey
from leakwatch.model.readings import Cycle, Inspection, Line, Moment, Sample
from leakwatch.probes import packages, pointers, symbols
from leakwatch.probes.devices.framework import DeviceTracer
from leakwatch.probes.heap import paths
from leakwatch.probes.heap.atomic_reads import HAS_GIL
from leakwatch.probes.heap.copy import copy_heap
from leakwatch.probes.sampler import Sampler
from leakwatch.probes.spare_memory import ROOM_SHARE, borrowing
from leakwatch.probes.tracer import Tracer
from leakwatch.process.holder_search import HolderSearch, ModuleSearch, stopped_clock
from leakwatch.support.extension import AVAILABLE

if AVAILABLE:
    from leakwatch.analysis.heap.survey import survey

# The CPU time for counting autograd graphs at one look, in pauses of up to 30 ms.
GRAPH_SECONDS = 0.5


def inspect(
    tracer: Tracer,
    lines: Collection[Line],
    also_others: bool = False,
    room_bytes: int | None = None,
    may_scan: bool = True,
    now: Callable[[], Moment] = stopped_clock,
) -> Inspector:
    """Searches for the samples of `lines`. With `also_others`, it notes any other it meets.
    With `may_scan`, it follows native pointers where Python's references do not lead to them."""
    if not AVAILABLE:  # on a free-threaded build, no object can be read safely
        return Inspector(ModuleSearch(now) if HAS_GIL else None)
    most_bytes = sys.maxsize if room_bytes is None else int(ROOM_SHARE * room_bytes)
    read_samples = partial(tracer.samples, None if also_others else lines)
    with borrowing():
        copy, blocks = copy_heap(most_bytes)
        samples = read_samples(blocks or None)  # there is no copy if there is no room for one
        del blocks  # which points to every sample
        hits = tracer.hits(copy) if isinstance(tracer, DeviceTracer) else copy.hits
        copy = replace(copy, hits=[hit for hit in hits if hit.address in samples])
        sought = {address: sample for address, sample in samples.items() if sample.line in lines}
        can_scan = may_scan and isinstance(tracer, Sampler)
        found = survey(
            copy, sought, partial(pointers.find_keepers, copy, most_bytes) if can_scan else None
        )
        types = [kind.address for kind in copy.object_types if kind.address]
        del copy
    search = HolderSearch(found, paths.follow_and_ask_arrays, now)
    inspector = Inspector(search, samples, read_samples, lines)
    inspector.type_addresses, inspector.most_bytes = types, most_bytes
    return inspector


class Inspector:
    # For a further copy: the types that this one had, and the most that one may take.
    type_addresses: Collection[int] = ()
    most_bytes = 0

    def __init__(
        self,
        search: HolderSearch | None = None,
        samples: Mapping[int, Sample] | None = None,
        read_samples: Callable[[], Mapping[int, Sample]] = dict,
        lines: Collection[Line] = (),
    ) -> None:
        """With no search it finds no holder. `samples` are those at the time of the copy."""
        self.search = search = search or HolderSearch(Survey(), lambda _: ())
        self.paths_to: dict[str, list[Paths]] = {}  # the holders that grew at the last look
        self.old_samples: Mapping[int, Sample] = {}  # from before the last call but one
        self._samples, self._read_samples, self._lines = samples or {}, read_samples, lines
        self._name_variable = cache(symbols.variable_at)
        self._exit_handlers = atexit._ncallbacks()  # their list is in C, where no copy reaches
        self._cycle = _named_cycle(search.survey.cycles)
        nodes = all_nodes(search.roots)
        self._graphs = [node for node in nodes if node.seen.has_graph and not node.is_one_of_many]
        self.is_in_doubt = any(map(choice.is_in_doubt, nodes))  # until a whole cycle has passed
        self._count_graphs()
        self._graphs = [node for node in self._graphs if node.is_graph]
        search.measure_buffers()
        for node in nodes:
            node.length, node.resident = node.later_length, node.later_resident

    def _count_graphs(self) -> None:
        deadline = time.thread_time() + GRAPH_SECONDS
        for node in self._graphs:
            if time.thread_time() < deadline and (length := self.search.count_graph(node)):
                node.is_graph, node.later_length = True, length

    def look(self, conclusive: bool) -> Inspection:
        """`conclusive` says that the blamed lines have allocated since this was made."""
        self.search.look_again()
        self._count_graphs()
        roots, found, elapsed = self.search.roots, self.search.survey, self.search.elapsed
        samples = holders.lasting_samples(roots, self._samples, self._read_samples())
        sought = [(it, at in found.reached) for at, it in samples.items() if it.line in self._lines]
        # Any program has some garbage. It matters only where names do not explain the samples.
        complete = found.is_whole and not holders.are_accounted_for(sought)
        in_garbage = found.in_garbage & samples.keys()
        complete |= found.is_whole and not in_garbage.isdisjoint(found.keepers)
        in_garbage = in_garbage if complete else frozenset()
        holding = holders.find_holders(roots, samples, elapsed, conclusive)
        if old := {at: it for at, it in samples.items() if self.old_samples.get(at) == it}:
            of_old = holders.find_holders(roots, old, elapsed, conclusive)
            holding = holders.judged_by_age(holding, of_old)
        self.paths_to = {
            each.name: list(map(found.paths.leading_to, each.steps))
            for each in holding
            if each.grew and AVAILABLE
        }
        return Inspection(
            blocks=holders.blocks_by_line(samples, in_garbage, found.keepers),
            native_holders=native_holders(samples, found.keepers, self._name_variable),
            garbage_share=found.garbage_share,
            holders=holding,
            reserves=holders.find_reserves(roots),
            cycle=self._cycle if complete else None,
            has_samples=bool(self._samples),
            complete=complete,
            collector_enabled=gc.isenabled() and gc.get_threshold()[0] > 0,
            exit_handlers_grew=atexit._ncallbacks() > self._exit_handlers + 1,
            garbage_types=found.garbage_types if in_garbage else (),
            garbage_extensions=found.garbage_extensions if complete else frozenset(),
        )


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
