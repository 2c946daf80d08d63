"""Waits for a program, so that signals and the exit status pass through as if it were us."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NoReturn

if sys.platform != "win32":
    import resource

# These cannot be caught, or must stop this process too, for the shell's job control.
_NOT_FORWARDED = ("SIGKILL", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU")
_PR_SET_PDEATHSIG = 1
# How long a signal that was sent to the whole group is given to reach the witness.
_WITNESS_SECONDS = 0.1


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    meanwhile: Callable[[int, int | None], AbstractContextManager[object]],
) -> tuple[int, int]:
    """The command's pid, and its status: negative for a signal.

    `meanwhile` is given its pid and that of our helper. It may start threads, since no fork follows.
    """
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)
        process = subprocess.Popen(command, env=environment)
        with meanwhile(process.pid, None):
            return process.pid, process.wait()

    numbers = signal.valid_signals() - {getattr(signal, name) for name in _NOT_FORWARDED}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored one may never come
    with contextlib.closing(_Witness()) as witness:
        prepare = partial(_as_if_started_directly, mask, on_child == signal.SIG_IGN)
        process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        with meanwhile(process.pid, witness.pid):
            while process.poll() is None:
                number = signal.sigwait(numbers)
                if number != signal.SIGCHLD:
                    has_it = witness.has_had(number) and os.getpgid(process.pid) == os.getpgrp()
                    if not has_it:
                        process.send_signal(number)
    return process.pid, process.returncode


class _Witness:
    """Ctrl-C and `killpg` reach the program themselves, and it must not get them twice. This process
    in the same group gets those too, and not one that was sent to the supervisor alone."""

    def __init__(self) -> None:
        (questions, self._ask), (self._answers, answer) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._ask)
                while asked := os.read(questions, 1):
                    if asked[0] not in signal.sigpending():
                        time.sleep(_WITNESS_SECONDS)
                    is_pending = asked[0] in signal.sigpending() and signal.sigwait([asked[0]])
                    os.write(answer, b"y" if is_pending else b"n")
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answer)

    def has_had(self, number: int) -> bool:
        with contextlib.suppress(BrokenPipeError):  # it was killed
            os.write(self._ask, bytes([number]))
        return os.read(self._answers, 1) == b"y"

    def close(self) -> None:
        os.close(self._ask)
        os.close(self._answers)
        os.waitpid(self.pid, 0)


def _as_if_started_directly(mask: set[int | signal.Signals], ignores_children: bool) -> None:
    if sys.platform == "linux":  # SIGKILL cannot be forwarded
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if ignores_children:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_like(status: int) -> NoReturn:
    """Without Python's own exit, where a broken stream of ours would change the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    if status < 0 and sys.platform != "win32":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os._exit(status if status >= 0 else 128 - status)
