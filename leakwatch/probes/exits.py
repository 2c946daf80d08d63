"""The exit status of a process that is not our child, whose parent may ask for it at once."""

from __future__ import annotations

import contextlib
import os
import struct
import sys

from leakwatch.probes import liveness, procfs

# PIDFD_GET_INFO, and its `pidfd_info`: the mask of wanted fields, and the status. From Linux 6.15.
_GET_INFO, _INFO, _EXIT = 0xC040FF0B, struct.Struct("Q52xi"), 1 << 3

_followed: dict[str | None, tuple[int, int | None]] = {}  # by identity: the pid and its descriptor


def follow(pid: int) -> None:
    """Has the kernel keep that process's status for us, if it can."""
    identity, descriptor = liveness.identity_of(pid), None
    if identity and identity not in _followed:
        with contextlib.suppress(
            OSError, AttributeError
        ):  # an old kernel, or a Python built on one
            descriptor = os.pidfd_open(pid)
        _followed[identity] = pid, descriptor


def status_of(identity: str | None) -> int | None:
    """Of a followed process that has ended. Negative for a signal."""
    if identity not in _followed or sys.platform != "linux":
        return None
    import fcntl

    pid, descriptor = _followed[identity]
    status = procfs.read_exit_status(pid)
    if descriptor is not None:
        with contextlib.suppress(OSError):
            mask, code = _INFO.unpack(fcntl.ioctl(descriptor, _GET_INFO, _INFO.pack(_EXIT, 0)))
            return os.waitstatus_to_exitcode(code) if mask & _EXIT else status
    return status
