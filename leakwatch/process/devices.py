"""A process's devices. Each gets a monitor of its own once the program has used it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from leakwatch.analysis.leaks.judge import TraceRequest
from leakwatch.analysis.oom.timeline import Rise
from leakwatch.model.device_memory import DeviceReading
from leakwatch.model.readings import Attempt, Reading
from leakwatch.probes.devices import counters, cuda_blocks, cuda_counters
from leakwatch.process import device_failures
from leakwatch.process.device_monitor import DeviceMonitor, NewExplainer
from leakwatch.process.device_peak import PeakBudgets
from leakwatch.process.leak_detector import LeakDetector
from leakwatch.report import Device, Finding, Peak, Vitals

NEW, LINES, FAILURES = "a GPU's limit", "the GPU's lines", "the watch on the GPU's failures"
USES = "the uses of the GPU's peak"


class CapturedDevice(NamedTuple):
    reading: DeviceReading
    captured: object = None  # by its tracer


def with_devices(vitals: Vitals, devices: Sequence[Device]) -> Vitals:
    if not devices:
        return vitals
    allocated = sum(each.allocated_bytes for each in devices)
    reserved = sum(each.reserved_bytes for each in devices)
    return replace(vitals, gpu_allocated_bytes=allocated, gpu_reserved_bytes=reserved)


class Devices:
    def __init__(self, attempt: Attempt, new_explainer: NewExplainer) -> None:
        """A device with no tracer uses the host's, which finds the line that adds to its holder."""
        self._attempt, self._new_explainer = attempt, new_explainer
        self._counters = counters.Counters(attempt)
        self._monitors: dict[tuple[str, str], DeviceMonitor] = {}  # by framework and name
        self._peak_budgets = PeakBudgets()

    @property
    def monitors(self) -> list[DeviceMonitor]:
        return list(self._monitors.values())

    @property
    def detectors(self) -> list[LeakDetector]:
        return [each.detector for each in self._monitors.values()]

    @property
    def figures(self) -> tuple[Device, ...]:
        return tuple(each.device for each in self._monitors.values())

    @property
    def findings(self) -> list[Finding]:
        return [finding for each in self._monitors.values() for finding in each.findings]

    @property
    def rises(self) -> list[Rise]:
        return [each.rise for each in self._monitors.values() if each.rise]

    @property
    def need_of_the_hosts_trace(self) -> TraceRequest | None:
        needs = (each.detector.judge.need for each in self._monitors.values() if not each.tracer)
        return next(filter(None, needs), None)

    @property
    def notes(self) -> tuple[str, ...]:
        untraced = {each.framework for each in self._monitors.values() if not each.tracer}
        return tuple(filter(None, (each.NOTE_WITHOUT_TRACER for each in untraced)))

    @property
    def peak_versions(self) -> object:
        return [each.peak_explainer.version for each in self._monitors.values()]

    def peaks(self, pid: int, name: str) -> list[Peak]:
        found = (each.peak_explainer.explained(each.peak) for each in self._monitors.values())
        return [replace(each, pid=pid, process=name) for each in found]

    def read_peaks(self, step: int | None, cannot_wait: bool = False) -> None:
        """The hooks see every peak, with its step. A run may end before its next reading."""
        for reading in cuda_counters.read_hooked():
            if totals := reading.totals:
                monitor = self._monitor_for(reading)
                monitor.note_heights(totals, step)
                explain = monitor.peak_explainer.explain
                self._attempt(USES, partial(explain, monitor.device, totals, cannot_wait))

    def finish(self, step: int | None) -> None:
        """As a watched call ends, which may be before any reading has seen the device."""
        for reading in cuda_counters.read_hooked():
            self._monitor_for(reading).note_last_figures(reading.device)
        self.read_peaks(step, cannot_wait=True)

    def _monitor_for(self, reading: DeviceReading) -> DeviceMonitor:
        if reading.key not in self._monitors:
            self._monitors[reading.key] = DeviceMonitor(
                reading, self._new_explainer, self._peak_budgets
            )
        return self._monitors[reading.key]

    def measure(self) -> list[CapturedDevice]:
        """This may run between two steps."""
        seen = []
        for reading in self._counters.read():
            monitor = self._monitors.get(reading.key)
            tracer = monitor.tracer if monitor else None
            captured = self._attempt(LINES, tracer.capture) if tracer and tracer.armed else None
            seen.append(CapturedDevice(reading, captured))
        return seen

    def add(
        self, measured: Sequence[CapturedDevice], host: Reading, step: int | None, stop_checks: int
    ) -> None:
        self._attempt(FAILURES, device_failures.watch)
        for reading, captured in measured:
            monitor, traced = self._attempt(NEW, partial(self._monitor_for, reading)), None
            if monitor is None:
                continue
            if monitor.tracer and monitor.tracer.armed and captured is not None:
                traced = self._attempt(LINES, partial(monitor.tracer.by_source, captured))
            monitor.add(reading, traced, host, stop_checks)
            if reading.totals is None:
                monitor.note_peak(reading.device.high_bytes, step)
        if measured:
            cuda_blocks.drop_unused_stacks()

    def review(self, now: float) -> None:
        for each in self._monitors.values():
            each.review(now)

    def arm_as_wanted(self) -> None:
        for each in self._monitors.values():
            each.arm_as_wanted()

    def disarm(self) -> None:
        for each in self._monitors.values():
            each.disarm()
