"""Each device's figures, from the frameworks that already use one."""

from __future__ import annotations

import os
import sys
from functools import cache, partial

from leakwatch.model.device_memory import DeviceReading
from leakwatch.model.readings import Attempt
from leakwatch.probes import procfs
from leakwatch.probes.devices.cuda_counters import Cuda
from leakwatch.probes.devices.framework import DeviceTracer, Framework
from leakwatch.probes.devices.jax_arrays import Jax
from leakwatch.probes.devices.tensorflow_arrays import TensorFlow

FRAMEWORKS: dict[str, type[Framework]] = {each.MODULE: each for each in (Cuda, TensorFlow, Jax)}


class Counters:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._frameworks = {name: framework() for name, framework in FRAMEWORKS.items()}

    def read(self) -> list[DeviceReading]:
        found: list[DeviceReading] = []
        for name in filter(sys.modules.__contains__, FRAMEWORKS):
            probe = partial(_read, self._frameworks[name])
            found += self._attempt(f"{name.partition('.')[0]}'s GPU counters", probe) or ()
        return found


def _read(framework: Framework) -> list[DeviceReading]:
    if not framework.SURVIVES_FORK and _is_forked(os.getpid()):
        return []
    try:
        return list(framework.read(sys.modules.get(framework.MODULE)))
    except AttributeError:  # it is still being imported
        return []


@cache
def _is_forked(pid: int) -> bool:
    return procfs.is_forked(pid)


def tracer_for(reading: DeviceReading) -> DeviceTracer | None:
    return FRAMEWORKS[reading.framework].tracer(reading.device.name)
