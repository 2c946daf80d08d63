"""Gathers the facts about a device that take long: its segments, and what the heap says of its blocks."""

from __future__ import annotations

from dataclasses import replace

from leakwatch.analysis.oom.why import LEAST_SHARE
from leakwatch.model.device_memory import Failure
from leakwatch.probes.devices import cuda_counters, cuda_failure
from leakwatch.probes.heap.copy import copy_heap
from leakwatch.process.holder_search import HolderSearch
from leakwatch.support.extension import AVAILABLE

if AVAILABLE:
    from leakwatch.analysis.heap.device_owners import DeviceSurvey


def with_segments_and_owners(failure: Failure) -> Failure:
    device = failure.device
    unused, limit = device.reserved_bytes - device.allocated_bytes, device.limit_bytes or 0
    could_fit = not limit or device.allocated_bytes + (failure.requested_bytes or 0) <= limit
    if (could_fit and unused >= LEAST_SHARE * limit) or not cuda_failure.may_be_recording():
        failure = cuda_failure.with_segments(failure)
    return _with_owners(failure)


def _with_owners(state: Failure) -> Failure:
    if not AVAILABLE:
        return state
    copy, _ = copy_heap(with_gradients=True)
    modules = {block.caller.module_address for block in state.blocks.values()}
    modules |= {state.caller.module_address} if state.caller else set()
    number = cuda_counters.number_of(state.device.name)
    device = DeviceSurvey(copy, number, modules, state.has_unwound)
    search = HolderSearch(device.survey)
    return replace(state, owners=device.owners(search.roots, search.count_graph))
