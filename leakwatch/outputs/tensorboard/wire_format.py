"""Encodes fields in protobuf's wire format. A message is its fields, one after another.

The protobuf package is never imported. It is slow to load, and a process can load only one release
and implementation, which the program must be free to choose.
"""

from __future__ import annotations

import math
import struct

_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 0, 1, 2, 5
_LARGEST_FLOAT_32 = 3.4028234663852886e38


def _varint(value: int) -> bytes:
    """Seven bits to a byte, lowest first. A negative number is written as its 64 bits."""
    value, encoded = value % 2**64, bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _key(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def integer(field: int, value: int) -> bytes:
    """Encodes an integer, a bool or an enum."""
    return _key(field, _VARINT) + _varint(int(value))


def float_64(field: int, value: float) -> bytes:
    return _key(field, _FIXED_64) + struct.pack("<d", value)


def float_32(field: int, value: float) -> bytes:
    if abs(value) > _LARGEST_FLOAT_32:
        value = math.copysign(math.inf, value)
    return _key(field, _FIXED_32) + struct.pack("<f", value)


def message(field: int, *parts: bytes) -> bytes:
    """Encodes a nested message, or plain bytes."""
    data = b"".join(parts)
    return _key(field, _LENGTH_DELIMITED) + _varint(len(data)) + data


def string(field: int, text: str) -> bytes:
    """Escapes invalid UTF-8, which a file's name may contain and a reader would refuse."""
    return message(field, text.encode(errors="backslashreplace"))
