"""How TensorFlow's devices and tensors are read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from leakwatch.libraries import tensorflow as library
from leakwatch.model.device_memory import DeviceReading
from leakwatch.probes.devices.framework import Framework
from leakwatch.report import Device

TYPES = library.LIBRARY.array_types


class TensorFlow(Framework):
    MODULE = "tensorflow.python.eager.context"

    def read(self, module: Any) -> Iterator[DeviceReading]:
        context = module.context_safe()
        for device in context._logical_devices if context and context._initialized else ():
            if device.device_type == "GPU":
                info = context.get_memory_info(device.name)
                # Its pool never shrinks, and is not reported, so the peak stands in for it.
                name, used = device.name.rpartition("device:")[2], info["current"]
                yield DeviceReading(self.MODULE, Device(name, used, info["peak"], used))


def ask_size(kind: Any, ask: Callable[[Any], Any]) -> tuple[int, bool]:
    """A tensor's bytes, and whether it is on a device. `ask` calls a native method on it."""
    count, number, device = map(ask, (kind._num_elements, kind._datatype_enum, kind.device.__get__))
    return count * sys.modules["tensorflow"].as_dtype(number).size, "CPU" not in device
