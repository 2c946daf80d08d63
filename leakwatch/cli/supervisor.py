"""Waits for a program, so that signals and the exit status pass through as if it were us."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_PR_SET_PDEATHSIG = 1
# How long the witness is given to die of a signal that was sent to the whole group.
_WITNESS_SECONDS = 0.1


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, int]:
    """The program's pid, and its status: negative for a signal."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)
        process = subprocess.Popen(command, env=environment)
        return process.pid, process.wait()

    # Ctrl-C and `killpg` reach the program themselves, and it must not get them twice. A witness
    # in the same process group dies of those, and not of a signal that was sent to us alone.
    witness = _witness()
    process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_die_with_us)

    def forward(number: int, _: object) -> None:
        nonlocal witness
        try:
            witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            process.send_signal(number)
        else:
            witness = _witness()

    for number in (getattr(signal, name) for name in _FORWARDED):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, forward)
    status = process.wait()
    witness.communicate()
    return process.pid, status


def _witness() -> subprocess.Popen[bytes]:
    return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def _die_with_us() -> None:
    if sys.platform == "linux":  # SIGKILL cannot be forwarded
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_like(status: int) -> NoReturn:
    if status < 0 and sys.platform != "win32":
        import resource

        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
