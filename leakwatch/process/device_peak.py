"""Explains one device's peak after it has passed, with as few copies of the heap as will do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from leakwatch.analysis.oom.device_parts import parts_of
from leakwatch.analysis.oom.device_uses import uses_of
from leakwatch.analysis.oom.peak_step import Replay
from leakwatch.analysis.oom.peaks import CLOSE, briefly
from leakwatch.model.device_memory import Block, Caller, DeviceTotals, Failure
from leakwatch.model.device_peak import HeapLook
from leakwatch.model.heap import HeapCopy
from leakwatch.probes.assignments import Assignments
from leakwatch.probes.devices import cuda_peak
from leakwatch.probes.devices.cuda_blocks import TABLE
from leakwatch.probes.heap.copy import copy_heap
from leakwatch.probes.spare_memory import borrowing
from leakwatch.process import saved_blocks
from leakwatch.process.holder_search import HolderSearch
from leakwatch.report import Device, Peak, StepMoment, Use
from leakwatch.support.budget import Budget
from leakwatch.support.clock import timestamp
from leakwatch.support.extension import AVAILABLE, native

if AVAILABLE:
    from leakwatch.analysis.heap.device_owners import DeviceSurvey

# Replays, and copies of the heap, may each take this share of a core once this much time is spent.
SHARE, BURST_SECONDS = 0.002, 1.0
# The heap is copied again if the last copy knows nothing of this share of a new peak.
UNKNOWN_SHARE = 0.1


class PeakBudgets:
    """For all the devices of a process."""

    def __init__(self) -> None:
        self.replays, self.copies = Budget(SHARE, BURST_SECONDS), Budget(SHARE, BURST_SECONDS)


class _Explained(NamedTuple):
    peak_bytes: int = 0
    uses: tuple[Use, ...] = ()
    moments: tuple[StepMoment, ...] = ()


class PeakExplainer:
    def __init__(self, budgets: PeakBudgets) -> None:
        self._budgets = budgets
        self._look, self._explained = HeapLook(), _Explained()
        self.version = (0, 0)  # of the peak that has been explained
        self._last_seen_bytes = 0
        self._assignments = Assignments()

    def explain(self, device: Device, totals: DeviceTotals, cannot_wait: bool) -> None:
        """Does nothing unless the peak is new, or more of its step has passed."""
        version = highest, _ = native.device_peak_version(totals.number)
        is_loading = not totals.iteration and highest > self._last_seen_bytes
        self._last_seen_bytes = highest
        if version == self.version or highest < self._explained.peak_bytes:
            return
        if cannot_wait or (self._budgets.replays.is_open and not is_loading):
            with self._budgets.replays.spending():
                self.version = version
                self._replay(device, totals)

    def _replay(self, device: Device, totals: DeviceTotals) -> None:
        if (step := cuda_peak.read_peak_step(totals.number)) is None:
            return
        replay, copies = Replay(step), self._budgets.copies
        if copies.is_open and replay.unknown_bytes(self._look) > UNKNOWN_SHARE * step.peak_bytes:
            with copies.spending():
                self._look = _look_at_heap(totals.number, replay.callers)
        state = Failure(
            replace(device, allocated_bytes=step.peak_bytes),
            timestamp(),
            requested_bytes=None,
            totals=totals._replace(iteration=step.iteration),
            sites=cuda_peak.sites_of(replay.blocks.values()),
        )
        state = replay.at_peak(state, self._look)
        parts = parts_of(state)
        paths = {name: it.path for name, it in self._look.owners.holders.items()}
        uses = self._assignments.added_to([*map(briefly, uses_of(state, parts, (), {}))], paths)
        self._explained = _Explained(
            step.peak_bytes, uses, replay.moments(state, parts, self._look)
        )
        saved_blocks.note_peak(state, parts)

    def explained(self, peak: Peak) -> Peak:
        """If the peak has risen a little since, that goes to the rest."""
        known = self._explained
        if not (known.uses and CLOSE * peak.bytes <= known.peak_bytes):
            return peak
        *named, rest = known.uses
        whole = max(peak.bytes, known.peak_bytes)
        uses = (*named, replace(rest, bytes=rest.bytes + whole - known.peak_bytes))
        return replace(peak, bytes=whole, uses=uses, through_step=known.moments)


def live_blocks(number: int) -> dict[int, Block]:
    with TABLE.lock:
        return TABLE.blocks(number)


def _look_at_heap(number: int, callers: frozenset[Caller]) -> HeapLook:
    """It leaves gradients alone, since a backward pass may be replacing them without the GIL."""
    before = live_blocks(number)
    with borrowing():
        copy, _ = copy_heap()
        return look_in(copy, number, before, live_blocks(number), callers)


def look_in(
    copy: HeapCopy,
    number: int,
    before: Mapping[int, Block],
    after: Mapping[int, Block],
    callers: frozenset[Caller] = frozenset(),
) -> HeapLook:
    """`before` and `after` are the blocks that were live on either side of the copy."""
    callers |= {block.caller for block in before.values()}
    modules = {caller.module_address for caller in callers}
    device = DeviceSurvey(copy, number, modules, has_unwound=True)  # no failure is under way
    search = HolderSearch(device.survey)
    owners = device.owners(search.roots, search.count_graph)
    return HeapLook(
        owners,
        {address: block for address, block in before.items() if after.get(address) == block},
        {at: it for at, it in owners.blocks.items() if at not in before and at not in after},
        callers,
    )
