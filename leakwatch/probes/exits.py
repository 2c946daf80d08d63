"""The exit status of a process that is not our child, whose parent may ask for it at once."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys

from leakwatch.probes import liveness, procfs

# PIDFD_GET_INFO, and its `pidfd_info`: the mask of wanted fields, and the status. From Linux 6.15.
_GET_INFO, _INFO, _EXIT = 0xC040FF0B, struct.Struct("Q52xi"), 1 << 3
_PIDFD_OPEN = 434  # conda's Pythons lack `os.pidfd_open`

_followed: dict[str | None, tuple[int, int]] = {}  # by identity: the pid and its descriptor


def follow(pid: int) -> None:
    """Has the kernel keep that process's status for us, if it can."""
    if (identity := liveness.identity_of(pid)) and identity not in _followed:
        _followed[identity] = pid, ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)


def status_of(identity: str | None) -> int | None:
    """Of a followed process that has ended. Negative for a signal."""
    if identity not in _followed or sys.platform != "linux":
        return None
    import fcntl

    pid, descriptor = _followed[identity]
    status = procfs.read_exit_status(pid)
    if descriptor >= 0:
        with contextlib.suppress(OSError):
            mask, code = _INFO.unpack(fcntl.ioctl(descriptor, _GET_INFO, _INFO.pack(_EXIT, 0)))
            return os.waitstatus_to_exitcode(code) if mask & _EXIT else status
    return status
