"""Fields in protobuf's wire format. A message is its fields, one after another.

The protobuf package is never imported: it is slow to load, it can be loaded only once in a process,
and which release and implementation that gets is for the program to choose.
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
    """Also for a bool or an enum."""
    return _key(field, _VARINT) + _varint(int(value))


def float_64(field: int, value: float) -> bytes:
    return _key(field, _FIXED_64) + struct.pack("<d", value)


def float_32(field: int, value: float) -> bytes:
    if abs(value) > _LARGEST_FLOAT_32:
        value = math.copysign(math.inf, value)
    return _key(field, _FIXED_32) + struct.pack("<f", value)


def message(field: int, *parts: bytes) -> bytes:
    """Also for plain bytes."""
    data = b"".join(parts)
    return _key(field, _LENGTH_DELIMITED) + _varint(len(data)) + data


def string(field: int, text: str) -> bytes:
    """A reader refuses invalid UTF-8, which a file's name may hold."""
    return message(field, text.encode(errors="backslashreplace"))
