"""A closer look at a leak that the copy of the heap leaves open: lost objects, or a pool's pages."""

from __future__ import annotations

from dataclasses import replace

from leakwatch.analysis.heap.survey import lost_like
from leakwatch.analysis.leaks.attribution import attribute
from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.metrics import MAPPINGS
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.analysis.leaks.verdict import decide
from leakwatch.model.readings import MIB, Inspection
from leakwatch.probes.call_stepping import CallStepper, calls_handed
from leakwatch.probes.heap.copy import copy_heap
from leakwatch.probes.sampler import Sampler
from leakwatch.probes.spare_memory import borrowing
from leakwatch.probes.tracer import Tracer
from leakwatch.process.inspector import Inspector
from leakwatch.support.extension import native

# Three huge pages, which is how a pool may take them.
ENOUGH_PAGE_BYTES = 6 * MIB
# A call has taken the pool's pages if it took this share of all that the process gained.
LEAST_PAGE_SHARE = 0.5


class LostObjects:
    """Follows a few new objects, to find the call in which they gain a reference."""

    def __init__(
        self, sampler: Sampler, suspect: Suspect, evidence: Evidence, inspector: Inspector
    ) -> None:
        sources = [source for source in suspect.sources if source.line in evidence.lines]
        self.stepping = CallStepper(sampler, sources, inspector.type_addresses)
        self._sites, self._most_bytes = evidence.sites, inspector.most_bytes
        self._sampler, self._lines = sampler, evidence.lines

    def has_seen_enough(self, have_lines_grown: bool) -> bool:
        return have_lines_grown or not self.stepping.goes_on

    def add_to(self, found: Inspection) -> Inspection:
        """Another copy of the heap tells which of the objects that were followed are lost."""
        self.stepping.stop()
        if self.stepping.still_alive(native.live_blocks()):
            with borrowing():
                copy, blocks = copy_heap(self._most_bytes)
                samples = self._sampler.samples(self._lines, blocks)
                lost = lost_like(copy, self.stepping.still_alive(blocks), samples)
                lost = lost if copy.is_whole else set()
                del copy
            keepers, last = self.stepping.keepers(lost)
            found = replace(found, keepers=keepers, handed_to=last)
        handed = (call for site in self._sites[:3] for call in calls_handed(site))
        return replace(found, handed_to=(*found.handed_to, *handed))


class PoolPages:
    """Finds the call in which a pool's pages are first written."""

    def __init__(self, sampler: Sampler) -> None:
        self.stepping = CallStepper(sampler)

    def has_seen_enough(self, have_lines_grown: bool) -> bool:
        return self.stepping.page_bytes >= ENOUGH_PAGE_BYTES or not self.stepping.goes_on

    def add_to(self, found: Inspection) -> Inspection:
        """A library's thread may take pages while this one sleeps, so a call must be into a library."""
        gained = self.stepping.page_bytes
        self.stepping.stop()
        fitting = [
            (abs(size - gained), call)
            for size, call in self.stepping.touching()
            if call.extension and size >= LEAST_PAGE_SHARE * gained > 0
        ]
        return replace(found, touching=min(fitting, key=lambda it: it[0])[1]) if fitting else found


def begin(
    tracer: Tracer, suspects: list[Suspect], found: Inspection, inspector: Inspector
) -> LostObjects | PoolPages | None:
    if not (isinstance(tracer, Sampler) and tracer.armed):
        return None
    for suspect in suspects:
        for evidence in attribute(suspect, found):
            finding = decide(evidence)
            if not finding or finding.verdict != "leak":
                continue
            if finding.kind == "unowned" and any(site.file for site in finding.sites):
                return LostObjects(tracer, suspect, evidence, inspector)
            # A pool's own threads have no line, but one of Python's may be waiting for them.
            is_pool = suspect.metric is MAPPINGS or evidence.kind in ("filling", "unexplained")
            if is_pool and not any(site.file for site in finding.sites):
                return PoolPages(tracer)
    return None
