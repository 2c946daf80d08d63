"""Writes TensorBoard's event file format.

TensorBoard's own writers are not used: `EventFileWriter` imports TensorFlow if it is installed, and
`RecordWriter` imports NumPy and another 30 MiB. The field numbers come from the .proto files in
TensorBoard's `compat/proto`, and the tests read the result with its reader.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from leakwatch.outputs.tensorboard import layout
from leakwatch.outputs.tensorboard.wire_format import float_32, float_64, integer, message, string
from leakwatch.support.files import append, read_plain, write_bytes

EVENTS_SUFFIX = ".leakwatch"
_CASTAGNOLI = 0x82F63B78
# The fields of Event, Summary, Summary.Value, SummaryMetadata, its PluginData and TensorProto.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY = 1, 2, 3, 5
_VALUE = 1
_TAG, _SIMPLE_VALUE, _TENSOR, _METADATA = 1, 2, 8, 9
_PLUGIN_DATA = 1
_PLUGIN_NAME = 1
_DTYPE, _STRING_VAL = 1, 8
_DT_STRING = 7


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


def _event_record(*fields: bytes, written: float | None = None) -> bytes:
    data = float_64(_WALL_TIME, written or time.time()) + b"".join(fields)
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _scalar(tag: str, value: float) -> bytes:
    return message(_VALUE, string(_TAG, tag), float_32(_SIMPLE_VALUE, value))


def _for_plugin(plugin: str, tag: str, data: bytes) -> bytes:
    return message(
        _VALUE,
        string(_TAG, tag),
        message(_TENSOR, integer(_DTYPE, _DT_STRING), message(_STRING_VAL, data)),
        message(_METADATA, message(_PLUGIN_DATA, string(_PLUGIN_NAME, plugin))),
    )


class EventFile:
    def __init__(self) -> None:
        self._name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        version = string(_FILE_VERSION, "brain.Event:2")
        charts = message(_SUMMARY, _for_plugin(layout.PLUGIN, layout.TAG, layout.layout()))
        self._header = _event_record(version) + _event_record(charts)

    def is_in(self, folder: Path) -> bool:
        return (folder / (self._name + EVENTS_SUFFIX)).exists()

    def write(
        self, folder: Path, step: int, scalars: Mapping[str, float], texts: Mapping[str, str]
    ) -> None:
        values = [_scalar(tag, value) for tag, value in scalars.items()]
        for tag, text in texts.items():
            values.append(_for_plugin("text", tag, text.encode(errors="backslashreplace")))
        record = _event_record(integer(_STEP, step), message(_SUMMARY, *values))
        append(folder / (self._name + EVENTS_SUFFIX), record, self._header)

    def move_to_step_zero(self, folder: Path) -> None:
        """Writes what it has so far again, all at step 0.

        A TensorBoard that is open follows a file by its name and offset, so the new one gets a later name.
        It never moves on from a file that has gone, so the old one is left, empty.
        """
        old = folder / (self._name + EVENTS_SUFFIX)
        self._name += ".steps"
        with contextlib.suppress(FileNotFoundError):
            records = map(_at_step_zero, _events(read_plain(old)[len(self._header) :]))
            append(folder / (self._name + EVENTS_SUFFIX), b"".join(records), self._header)
            write_bytes(old, b"")


def _events(records: bytes) -> Iterator[bytes]:
    at = 0
    while at + 12 <= len(records):
        start, (length,) = at + 12, struct.unpack_from("<Q", records, at)
        if (at := start + length + 4) <= len(records):
            yield records[start : start + length]


def _at_step_zero(event: bytes) -> bytes:
    """As `write` made it: nine bytes of time, the step, and the summary. No step means 0."""
    end_of_step = next(at for at in range(10, len(event)) if event[at] < 0x80) + 1
    return _event_record(event[end_of_step:], written=struct.unpack_from("<d", event, 1)[0])
