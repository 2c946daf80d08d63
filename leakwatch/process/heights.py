"""What one process's own watch knows of its use of memory: its peak, and its largest holders."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace

from leakwatch.analysis.heap.largest import garbage_of, largest_holders
from leakwatch.analysis.oom.peaks import CLOSE, HighWater
from leakwatch.model.flight import Holdings, Record
from leakwatch.model.readings import MIB
from leakwatch.probes import recorder
from leakwatch.probes.heap.copy import copy_heap
from leakwatch.probes.spare_memory import borrowing, programs_high_water
from leakwatch.process.holder_search import HolderSearch
from leakwatch.report import Finding, Peak, Use, Vitals
from leakwatch.support.budget import Budget
from leakwatch.support.clock import timestamp
from leakwatch.support.extension import AVAILABLE

if AVAILABLE:
    from leakwatch.analysis.heap.survey import survey_by_size

# The holders are looked for in a process of this size, and again once it has grown by this factor.
LEAST_BYTES, COPY_FACTOR = 64 * MIB, 1.3
# Buffers that are older than the watch are measured again, with no copy, at this factor.
FILL_FACTOR = 1.05
# A copy of the heap needs this much to reach the user's names.
LEAST_COPY_BYTES = 4 * MIB
# The program stands still for the copy, which is cut short after this long.
PAUSE_SECONDS = 0.3
LOOK_SHARE, LOOK_BURST_SECONDS = 0.002, 1.0


class LargestHolders:
    def __init__(self, record: Record, most_bytes: int) -> None:
        """`record` was taken just now."""
        with borrowing():
            copy, blocks = copy_heap(most_bytes, PAUSE_SECONDS, of_coarse_table=True)
            self._search = HolderSearch(survey_by_size(copy))
            del copy
        places = {number: line.place for line in record.lines for number in line.numbers}
        self._samples = {
            address: (places[site], size * weight)
            for address, size, weight, site, generation in struct.iter_unpack("QQfII4x", blocks)
            if site in places and generation == record.generation
        }

    def holdings(self, record: Record) -> Holdings:
        self._search.look_again()
        unrecorded = record.anonymous_bytes - record.recorded_bytes
        found = largest_holders(self._search.roots, self._samples)
        return Holdings([*found, garbage_of(self._search.survey, self._samples)], unrecorded)


class Heights:
    def __init__(self) -> None:
        self.holdings: Holdings | None = None
        self._high_water = HighWater()
        self._budget = Budget(LOOK_SHARE, LOOK_BURST_SECONDS)
        self._search: LargestHolders | None = None
        self._copied_at_bytes = self._looked_at_bytes = self._kernels_mark = self._modules = 0
        self._measured_at_modules: int | None = None
        self._imported_bytes: int | None = None

    @property
    def recorded_peak_bytes(self) -> int:
        return self._high_water.record.rss_bytes if self._high_water.record else 0

    @property
    def peak_record(self) -> Record | None:
        return self._high_water.completed_record

    def imported_bytes(self, modules: int, vitals: Vitals) -> int | None:
        """Measured once many new modules have stopped coming. What no line accounts for by then
        counts too, since a library's initialisers run before its calls to malloc can be hooked."""
        was_importing, self._modules = modules != self._modules, modules
        if self._measured_at_modules is None:
            self._measured_at_modules = modules
        elif not was_importing and modules >= COPY_FACTOR * self._measured_at_modules:
            self._measured_at_modules = modules
            if record := recorder.record_now():
                others = record.recorded_bytes - record.imported_bytes + record.older_bytes
                others += (vitals.allocator_free_bytes or 0) + (
                    record.leakwatch_resident_bytes or 0
                )
                self._imported_bytes = max(record.anonymous_bytes - others, record.imported_bytes)
        return self._imported_bytes

    def add(self, step: int | None, vitals: Vitals) -> None:
        water = self._high_water
        water.record = recorder.record_of_peak(self.recorded_peak_bytes) or water.record
        water.note_fullest(recorder.take_fullest_record())
        self._kernels_mark = vitals.high_water_bytes or 0
        own_mark = programs_high_water(self._kernels_mark)
        water.add(timestamp(), step, replace(vitals, high_water_bytes=own_mark))

    def peaks(
        self, pid: int, name: str, findings: Sequence[Finding], older: tuple[Use, ...] | None
    ) -> tuple[Peak, ...]:
        """`older` are the holders of what it had before the watch."""
        return tuple(
            replace(
                it,
                with_leakwatch=self._kernels_mark
                if it.bytes < CLOSE * self._kernels_mark
                else None,
                breakdown=it.breakdown and replace(it.breakdown, holders=older),
            )
            for it in self._high_water.peak(pid, name, self.holdings, findings)
        )

    def look_if_grown(self, anonymous_bytes: int, most_bytes: int) -> bool:
        """True if there are new holdings. The look may take `most_bytes` while it lasts."""
        if not (AVAILABLE and most_bytes >= LEAST_COPY_BYTES and self._budget.is_open):
            return False
        is_filling = self.holdings and any(
            (each.ceiling_bytes or 0) >= LEAST_BYTES and not each.shares
            for each in self.holdings.items
        )
        needs_copy = anonymous_bytes >= max(LEAST_BYTES, COPY_FACTOR * self._copied_at_bytes)
        if not (
            needs_copy or (is_filling and anonymous_bytes >= FILL_FACTOR * self._looked_at_bytes)
        ):
            return False
        with self._budget.spending():
            if (record := recorder.record_now()) is None:
                return False
            if needs_copy or self._search is None:
                self._copied_at_bytes = anonymous_bytes
                self._search = LargestHolders(record, most_bytes)
            self.holdings, self._looked_at_bytes = self._search.holdings(record), anonymous_bytes
        return True
