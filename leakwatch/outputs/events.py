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


class EventFile:
    def __init__(self) -> None:
        self._name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"

    def is_in(self, folder: Path) -> bool:
        return (folder / (self._name + EVENTS_SUFFIX)).exists()

    def write(
        self, folder: Path, step: int, scalars: Mapping[str, float], texts: Mapping[str, str]
    ) -> None:
        event = Event(wall_time=time.time(), step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        for tag, text in texts.items():
            entry = event.summary.value.add(tag=tag)
            entry.metadata.plugin_data.plugin_name = "text"
            entry.tensor.dtype = DT_STRING
            entry.tensor.string_val.append(text.encode())
        header = _record(Event(wall_time=event.wall_time, file_version="brain.Event:2"))
        append(folder / (self._name + EVENTS_SUFFIX), _record(event), header)
