"""The watch on a process's devices. Each has readings, a judge and findings of its own."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from leakwatch.analysis.judge import Judge, Need
from leakwatch.analysis.metrics import GPU, UNTRACED_GPU
from leakwatch.analysis.timeline import Rise, Timeline
from leakwatch.flight import Gauge
from leakwatch.probes.devices import counters, cuda_ledger
from leakwatch.probes.devices.jax_arrays import JaxTracer
from leakwatch.probes.extension import AVAILABLE
from leakwatch.probes.tracer import Tracer
from leakwatch.readings import Attempt, Reading
from leakwatch.report import Device, Finding, Peak, Vitals
from leakwatch.runtime import device_failures
from leakwatch.runtime.explain import Explainer
from leakwatch.runtime.inquiry import Inquiry

# The highest use within this time is what a forecast starts from.
HIGH_SECONDS = 60.0
NO_LINES = (
    "torch's CUDA allocator could not be hooked, so GPU memory has holders but no lines of its own."
)
_Key = tuple[str, str]  # a framework's module, and its name for a device


class Seen(NamedTuple):
    framework: str
    device: Device
    captured: object = None


def tracer_for(framework: str, device: Device) -> Tracer | None:
    if framework == counters.TORCH and cuda_ledger.is_hooked():
        return cuda_ledger.CudaTracer(int(device.name.partition(":")[2]))
    if framework == counters.JAX and AVAILABLE:
        devices = counters.jax_devices(sys.modules[framework])
        return JaxTracer(next(each for each in devices if str(each) == device.name))
    return None


def vitals_of(device: Device) -> Vitals:
    """A device's judge takes it for a process that has no other memory."""
    return Vitals(
        device.allocated_bytes, device.allocated_bytes, gpu_allocated_bytes=device.allocated_bytes
    )


def with_devices(vitals: Vitals, devices: Sequence[Device]) -> Vitals:
    if not devices:
        return vitals
    allocated, reserved = (
        sum(getattr(it, name) for it in devices) for name in ("allocated_bytes", "reserved_bytes")
    )
    return replace(vitals, gpu_allocated_bytes=allocated, gpu_reserved_bytes=reserved)


class _Watched:
    def __init__(
        self,
        device: Device,
        tracer: Tracer | None,
        new_explainer: Callable[[Judge, Tracer | None], Explainer],
    ) -> None:
        judge = Judge(metrics=[GPU if tracer else UNTRACED_GPU])
        self.device, self.tracer, self.inquiry = (
            device,
            tracer,
            Inquiry(judge, new_explainer(judge, tracer)),
        )
        self.peak = Peak("gpu", device.name)
        self.rise: Rise | None = None
        self._highs: deque[tuple[float, int]] = deque()
        self._timeline = Timeline()

    def add(self, seen: Seen, reading: Reading, step: int | None, turns: int) -> None:
        device, now = seen.device, reading.moment.seconds
        self._highs.append((now, device.high_bytes))
        while self._highs[0][0] < now - HIGH_SECONDS:
            self._highs.popleft()
        self.device = replace(device, high_bytes=max(high for _, high in self._highs))
        if device.high_bytes > self.peak.bytes:
            self.peak = replace(self.peak, bytes=device.high_bytes, step=step, time=time.time())
        if device.limit_bytes:
            gauge = Gauge(
                "memory", device.name, device.limit_bytes, device.high_bytes, device.high_bytes
            )
            self.rise = self._timeline.add(now, gauge, reading.moment.step, turns).rise
        self.inquiry.judge.add(replace(reading, vitals=vitals_of(device)))

    def arm_as_wanted(self) -> None:
        tracer, is_wanted = self.tracer, self.inquiry.wants_trace
        if tracer and tracer.armed and not (is_wanted and tracer.renew()):
            self.disarm()
        if tracer and is_wanted and not tracer.armed:
            tracer.arm()

    def disarm(self) -> None:
        self.inquiry.end_trace()
        if self.tracer:
            self.tracer.disarm()


class Devices:
    def __init__(
        self, attempt: Attempt, new_explainer: Callable[[Judge, Tracer | None], Explainer]
    ) -> None:
        """With no tracer of its own, a device's explainer has the host's, for its holder's line."""
        self._attempt, self._new_explainer = attempt, new_explainer
        self._counters = counters.Counters(attempt)
        self._watched: dict[_Key, _Watched] = {}

    @property
    def inquiries(self) -> list[Inquiry]:
        return [each.inquiry for each in self._watched.values()]

    @property
    def figures(self) -> tuple[Device, ...]:
        return tuple(each.device for each in self._watched.values())

    @property
    def findings(self) -> list[Finding]:
        watched = self._watched.values()
        return [
            replace(it, device=each.device.name)
            for each in watched
            for it in each.inquiry.judge.findings
        ]

    @property
    def rises(self) -> list[Rise]:
        return [each.rise for each in self._watched.values() if each.rise]

    @property
    def need_of_the_hosts_trace(self) -> Need | None:
        needs = (each.inquiry.judge.need for each in self._watched.values() if not each.tracer)
        return next(filter(None, needs), None)

    @property
    def notes(self) -> tuple[str, ...]:
        lacks_lines = (
            not it.tracer
            for (framework, _), it in self._watched.items()
            if framework == counters.TORCH
        )
        return (NO_LINES,) * any(lacks_lines)

    def peaks(self, pid: int, name: str) -> list[Peak]:
        """The hooks know the very step, and miss no height."""
        books = {f"cuda:{number}": book for number, book in cuda_ledger.read_books().items()}
        for (framework, device), each in self._watched.items():
            book = books.get(device) if framework == counters.TORCH else None
            if book and book.highest_bytes >= each.peak.bytes:
                step = (
                    book.highest_step
                    if book.highest_step >= 0 and each.peak.step is not None
                    else each.peak.step
                )
                each.peak = replace(each.peak, bytes=book.highest_bytes, step=step)
        return [replace(each.peak, pid=pid, process=name) for each in self._watched.values()]

    def measure(self) -> list[Seen]:
        """This may run between two steps."""
        seen = []
        for framework, device in self._counters.read():
            known = self._watched.get((framework, device.name))
            is_tracing = known and known.tracer and known.tracer.armed
            captured = (
                self._attempt("the GPU's lines", known.tracer.capture)
                if known and known.tracer and is_tracing
                else None
            )
            seen.append(Seen(framework, device, captured))
        return seen

    def add(self, measured: Sequence[Seen], reading: Reading, step: int | None, turns: int) -> None:
        """`reading` is the host's, of the same moment."""
        self._attempt("the watch on the GPU's failures", device_failures.watch)
        for seen in measured:
            key = seen.framework, seen.device.name
            if key not in self._watched:
                self._watched[key] = _Watched(
                    seen.device, tracer_for(*seen[:2]), self._new_explainer
                )
            watched, traced = self._watched[key], None
            if (tracer := watched.tracer) and tracer.armed and seen.captured is not None:
                traced = self._attempt("the GPU's lines", partial(tracer.by_source, seen.captured))
            own = replace(reading, traced=traced, sample_bytes=tracer.sample_bytes if tracer else 0)
            watched.add(seen, own, step, turns)
        if measured:
            cuda_ledger.tend()

    def arm_as_wanted(self) -> None:
        for each in self._watched.values():
            each.arm_as_wanted()

    def disarm(self) -> None:
        for each in self._watched.values():
            each.disarm()
