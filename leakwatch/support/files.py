"""Opens files without harm to the program, and without following a link that another user planted.

A program may close every descriptor, ours among them, and then open files of its own. So none of ours
stays open between two uses, and for as long as one is open it has a high number.

A run's folder may be one that others can write in. They could put a link there, under one of our
names, to a file of this user's, or a FIFO, which would keep us waiting for ever.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from pathlib import Path

from leakwatch.support.extension import AVAILABLE, native

_NO_LINK: int = getattr(os, "O_NOFOLLOW", 0)  # Windows has neither
_NO_WAIT: int = getattr(os, "O_NONBLOCK", 0)
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def opener(path: str | os.PathLike[str], flags: int) -> int:
    """For `open`. It reads anything, as /proc needs, and writes only what `plain_opener` would."""
    return plain_opener(path, flags) if flags & (os.O_WRONLY | os.O_RDWR) else _open(path, flags)


def plain_opener(path: str | os.PathLike[str], flags: int) -> int:
    """Raises PermissionError for a link, a FIFO, a device or a folder."""
    try:
        descriptor = _open(path, flags | _NO_LINK | _NO_WAIT)
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.ENXIO, errno.EISDIR):
            raise
    else:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return descriptor
        os.close(descriptor)
    raise PermissionError(f"{os.fspath(path)} is a link, or is not a plain file")


def _open(path: str | os.PathLike[str], flags: int) -> int:
    return native.open_high(path, flags) if AVAILABLE else os.open(path, flags, 0o666)


def refuse_planted_links(folder: Path) -> None:
    """Raises PermissionError if the way to the folder is through a link that is not to be trusted.

    That is one in a folder that others can write in, unless it belongs to this user, to root, or to
    the owner of a folder on the way that nobody else could have put there.
    """
    if not hasattr(os, "geteuid"):
        return
    folder, trusted, is_shared = folder.absolute(), {0, os.geteuid()}, False
    with contextlib.suppress(FileNotFoundError):  # the rest is yet to be made
        for path in (*reversed(folder.parents), folder):
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                if is_shared and status.st_uid not in trusted:
                    raise PermissionError(
                        f"{path} is another user's link, and is not followed: set log_dir elsewhere"
                    )
                status = os.stat(path)
            if not is_shared:
                trusted.add(status.st_uid)
            is_shared = status.st_uid not in trusted or bool(status.st_mode & _OTHERS_WRITE)


def read_bytes(path: str | os.PathLike[str], most: int = -1) -> bytes:
    with open(path, "rb", buffering=0, opener=opener) as file:
        return file.read(most)


def read_plain(path: str | os.PathLike[str], most: int = -1) -> bytes:
    """For a file in a run's folder."""
    with open(path, "rb", buffering=0, opener=plain_opener) as file:
        return file.read(most)


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Into a new file. One that is there may be a hard link, so only its name is taken."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    with open(path, "xb", opener=opener) as file:
        file.write(data)


def touch(path: str | os.PathLike[str]) -> None:
    os.utime(path, follow_symlinks=os.utime not in os.supports_follow_symlinks)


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
