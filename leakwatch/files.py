"""Opens files without using a descriptor's number that the program may be about to be given.

A program may close every descriptor, ours among them, and then open files of its own. So none of ours
stays open between two uses, and for as long as one is open it has a high number.
"""

from __future__ import annotations

import errno
import os

from leakwatch.probes.extension import AVAILABLE, native


def opener(path: str | os.PathLike[str], flags: int) -> int:
    return native.open_high(path, flags) if AVAILABLE else os.open(path, flags, 0o666)


def read_bytes(path: str | os.PathLike[str], most: int = -1) -> bytes:
    with open(path, "rb", buffering=0, opener=opener) as file:
        return file.read(most)


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    with open(path, "wb", opener=opener) as file:
        file.write(data)


def append(path: str | os.PathLike[str], data: bytes, header: bytes) -> None:
    """All of a record or, on a full disk, none of it: half of one would hide those after it.

    A new file gets the header first.
    """
    with open(path, "ab", buffering=0, opener=opener) as file:
        size = file.tell()
        data = data if size else header + data
        written = 0
        try:
            written = file.write(data)
        finally:
            if written < len(data):
                file.truncate(size) if size else os.unlink(path)
    if written < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
