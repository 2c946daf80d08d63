"""An event file that TensorBoard reads.

Its own writers are not used: `EventFileWriter` imports TensorFlow if that is installed, and
`RecordWriter` imports NumPy and 30 MiB besides.
"""

from __future__ import annotations

import os
import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_STRING

from leakwatch.files import append
from leakwatch.outputs import layout

EVENTS_SUFFIX = ".leakwatch"
_CASTAGNOLI = 0x82F63B78


def _crc_entry(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ _CASTAGNOLI * (value & 1)
    return value


_CRC_TABLE = [_crc_entry(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """The masked CRC-32C of the TFRecord format."""
    crc, table = 0xFFFFFFFF, _CRC_TABLE
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _record(event: Event) -> bytes:
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _add_string(event: Event, plugin: str, tag: str, data: bytes) -> None:
    entry = event.summary.value.add(tag=tag)
    entry.metadata.plugin_data.plugin_name = plugin
    entry.tensor.dtype = DT_STRING
    entry.tensor.string_val.append(data)


class EventFile:
    def __init__(self) -> None:
        self._name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        charts = Event(wall_time=version.wall_time)
        _add_string(charts, layout.PLUGIN, layout.TAG, layout.layout())
        self._header = _record(version) + _record(charts)

    def is_in(self, folder: Path) -> bool:
        return (folder / (self._name + EVENTS_SUFFIX)).exists()

    def write(
        self, folder: Path, step: int, scalars: Mapping[str, float], texts: Mapping[str, str]
    ) -> None:
        event = Event(wall_time=time.time(), step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        for tag, text in texts.items():
            _add_string(event, "text", tag, text.encode())
        append(folder / (self._name + EVENTS_SUFFIX), _record(event), self._header)
