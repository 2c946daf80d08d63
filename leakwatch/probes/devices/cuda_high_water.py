"""How far torch's memory on each CUDA device rises within one stretch of the program."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from leakwatch.model.device_peak import PeakStep
from leakwatch.probes.devices import cuda_blocks, cuda_peak
from leakwatch.probes.devices.cuda_counters import Cuda, has_statistics


class DeviceHighWater:
    """It starts when made. The lines come from the flight recorder's hooks, so those must be in."""

    FRAMEWORK = Cuda.MODULE

    def __init__(self) -> None:
        self._had_started = bool(_devices())
        self._start = {number: _module().memory_allocated(number) for number in _devices()}
        for number in self._start:
            _module().reset_peak_memory_stats(number)
        self._highest = {it.number: it.highest_bytes for it in cuda_blocks.read_totals().values()}
        with cuda_blocks.TABLE.lock:
            self.older = {at for it in self._highest for at in cuda_blocks.TABLE.blocks(it)}

    @property
    def has_started_driver(self) -> bool:
        return bool(_devices()) and not self._had_started

    def finish(self) -> Iterator[tuple[str, int, PeakStep | None]]:
        """Each device's name, its rise and, if the hooks still have them, the events up to the peak."""
        totals = cuda_blocks.read_totals()
        for number in _devices():
            hooked = totals[number].highest_bytes if number in totals else 0
            is_new = hooked > self._highest.get(number, 0)
            # The program may have reset torch's own figure meanwhile.
            highest = max(_module().max_memory_allocated(number), hooked * is_new)
            step = cuda_peak.read_peak_step(number) if is_new else None
            yield f"cuda:{number}", highest - self._start.get(number, 0), step


def _module() -> Any:
    return sys.modules.get(Cuda.MODULE)


def _devices() -> range:
    """None until the program has started CUDA."""
    is_in_use = _module() and _module().is_initialized() and has_statistics()
    return range(_module().device_count() if is_in_use else 0)
