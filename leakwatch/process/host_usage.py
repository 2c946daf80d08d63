"""Gathers the facts for an account of this process's memory: the kernel's pages, and the heap."""

from __future__ import annotations

import mmap
import os
import struct
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from leakwatch.analysis.oom.account import scaled_to_fit
from leakwatch.analysis.usage.host import by_line, known_background, usage_of
from leakwatch.model.flight import Record
from leakwatch.model.heap import HeapCopy
from leakwatch.model.usage import HeapRows, NativeWeights
from leakwatch.probes import pointers, recorder, regions
from leakwatch.probes.allocators import is_malloc_glibcs, read_small_objects
from leakwatch.probes.assignments import Assignments
from leakwatch.probes.heap.copy import LONGEST_PAUSE_SECONDS, copy_heap
from leakwatch.probes.pages import PageTable
from leakwatch.process.heights import PAUSE_SECONDS
from leakwatch.process.holder_search import HolderSearch
from leakwatch.report import Usage, Use, Vitals
from leakwatch.support.extension import AVAILABLE

if AVAILABLE:
    from leakwatch.analysis.usage.holders import RecordedBlock, UsageSurvey, freed_since

NO_EXTENSION = "Holders and lines need leakwatch's C extension, which is not loaded."
NO_ROOM = "Too little memory is free for a look at the heap, so there are lines but no holders."
CUT_SHORT = "The look at the heap was cut short to spare the program, so a holder may have more."


class HostLook:
    """The heap's copy is kept, since a GPU's account needs it too."""

    def __init__(self, counts_inherited: bool, most_bytes: int, is_thorough: bool) -> None:
        """Unless it `is_thorough`, it has only the user's Python objects, at a fraction of the cost."""
        self.unpaused_seconds = 0.0  # of work during which the program went on
        self._counts_inherited, self._most_bytes = counts_inherited, most_bytes
        self._is_thorough = is_thorough
        self._scans_native = is_thorough and is_malloc_glibcs()
        self._record, self._regions = recorder.record_now(), regions.read_regions(os.getpid())
        self._small_objects = read_small_objects()[0] if self._scans_native else None
        self._freed_meanwhile: list[Use] = []
        self.copy: HeapCopy | None = None
        if AVAILABLE:
            self._pages = PageTable(self._regions, counts_inherited)
            copy, self._blocks = copy_heap(
                most_bytes,
                LONGEST_PAUSE_SECONDS if is_thorough else PAUSE_SECONDS,
                of_coarse_table=True,
                pages=self._pages,
                is_users_only=not is_thorough,
            )
            self.copy = copy if copy.roots else None
            self._record_after = recorder.record_now()

    def usage(self, vitals: Vitals) -> Usage:
        if self.copy:
            heap, was_cut_short = self._rows(self.copy)
            note = CUT_SHORT if was_cut_short else None
        else:
            heap, note = by_line(self._record), NO_ROOM if AVAILABLE else NO_EXTENSION
        background, small = known_background(self._record), self._small_objects
        # The copy leaves out the modules' code, so their estimate is needed even with a whole one.
        background["imports"] = max(background.get("imports", 0), vitals.imported_bytes or 0)
        if heap.free_bytes is None or note:
            holes = vitals.allocator_free_bytes or 0
        else:  # measured, where the vitals have an estimate
            holes = heap.free_bytes + (small.held_bytes - small.used_bytes if small else 0)
        if not self._counts_inherited:  # what a buffer lacks may be the parent's, and not unwritten
            heap = replace(heap, uses=[replace(use, ceiling=None) for use in heap.uses])
        family = regions.fork_family(os.getpid())
        account_of = partial(usage_of, self._regions, family, self._counts_inherited)
        found = account_of(heap, background, holes)
        if freed := scaled_to_fit(self._freed_meanwhile, found.uses[-1].bytes):
            found = account_of(replace(heap, uses=[*heap.uses, *freed]), background, holes)
        if not self._is_thorough:  # a view that stays open would repeat the search
            found = replace(found, uses=Assignments().added_to(found.uses, heap.paths))
        return replace(found, note=note)

    def _rows(self, copy: HeapCopy) -> tuple[HeapRows, bool]:
        record = self._record or Record(0, 0, 0, 0, older_bytes=sys.maxsize)
        record = _with_later_lines(record, self._record_after)
        lines = {site: number for number, line in enumerate(record.lines) for site in line.numbers}
        recorded = {
            address: RecordedBlock(lines[site], size, weight, not address % mmap.PAGESIZE)
            for address, size, weight, site, generation in struct.iter_unpack(
                "QQfII4x", self._blocks
            )
            if site in lines and generation == record.generation
        }
        if self._record:
            self._freed_meanwhile = list(freed_since(self._record, recorded.values()))

        def weigh(sizes: Mapping[int, int], left_out: Iterable[int]) -> NativeWeights:
            began = time.thread_time()
            found = pointers.weigh_native(copy, self._most_bytes, sizes, left_out, self._pages)
            self.unpaused_seconds = time.thread_time() - began
            return found

        survey = UsageSurvey(copy, record, recorded, weigh if self._scans_native else None)
        rows = survey.rows(HolderSearch(survey.survey).roots, self._pages.unclaimed_bytes)
        return rows, copy.was_cut_short or not (survey.native is None or survey.native.is_whole)


def _with_later_lines(record: Record, later: Record | None) -> Record:
    """A step's blocks come and go, so the copy may have some whose line had none a moment before."""
    if later is None or later.generation != record.generation:
        return record
    known = {number for line in record.lines for number in line.numbers}
    new = (it for it in later.lines if not (it.is_in_arenas or known.issuperset(it.numbers)))
    return replace(record, lines=(*record.lines, *new))
