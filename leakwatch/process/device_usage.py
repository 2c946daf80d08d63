"""Gathers the facts for an account of one GPU's memory as it is now."""

from __future__ import annotations

from dataclasses import replace

from leakwatch.analysis.oom.pool import uses_of_arrays
from leakwatch.analysis.usage.device import device_usage, uses_of_blocks
from leakwatch.model.device_memory import Block, Failure
from leakwatch.model.heap import HeapCopy
from leakwatch.probes.devices import cuda_blocks, cuda_counters, cuda_peak
from leakwatch.probes.devices.jax_arrays import JaxTracer
from leakwatch.process import device_peak, pool_failures
from leakwatch.process.device_monitor import DeviceMonitor
from leakwatch.report import Usage, Use
from leakwatch.support.clock import timestamp


class DeviceLook:
    """It is made just before the heap is copied, and `note_blocks` is called just after."""

    def __init__(self, monitor: DeviceMonitor) -> None:
        self._monitor, self._device = monitor, monitor.device

    def note_blocks(self) -> None:
        """Only torch's allocator tells of its blocks."""

    def usage(self, copy: HeapCopy | None) -> Usage:
        return device_usage(self._device, self._uses(copy))

    def _uses(self, copy: HeapCopy | None) -> tuple[Use, ...]:
        tracer = self._monitor.tracer
        arrays = dict(tracer.arrays()) if isinstance(tracer, JaxTracer) else {}
        named = pool_failures.with_holders(arrays, tracer, copy) if copy else arrays.values()
        return uses_of_arrays(named, self._device.allocated_bytes)


class CudaLook(DeviceLook):
    def __init__(self, monitor: DeviceMonitor) -> None:
        super().__init__(monitor)
        self._number = cuda_counters.number_of(self._device.name)
        self._before = self._after = self._live_blocks()

    def _live_blocks(self) -> dict[int, Block]:
        return device_peak.live_blocks(self._number) if self._monitor.tracer else {}

    def note_blocks(self) -> None:
        self._totals = cuda_blocks.read_totals().get(self._number)
        self._after = self._live_blocks()
        if now := self._totals:
            figures = {"allocated_bytes": now.allocated_bytes, "reserved_bytes": now.reserved_bytes}
            self._device = replace(self._device, **figures)  # type: ignore[arg-type]

    def _uses(self, copy: HeapCopy | None) -> tuple[Use, ...]:
        sites = cuda_peak.sites_of(self._after.values())
        state = Failure(self._device, timestamp(), None, totals=self._totals, blocks=self._after)
        look = device_peak.look_in(copy, self._number, self._before, self._after) if copy else None
        return uses_of_blocks(replace(state, sites=sites), look)


def begin(monitor: DeviceMonitor) -> DeviceLook:
    return CudaLook(monitor) if monitor.framework is cuda_counters.Cuda else DeviceLook(monitor)
