"""Waits for a program, so that signals and the exit status pass through as if it were us."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from functools import partial
from typing import NoReturn

from leakwatch.startup.command import Command

if sys.platform != "win32":
    import resource

# These cannot be caught, or must stop this process too, for the shell's job control.
_NOT_FORWARDED = ("SIGKILL", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU")
_PR_SET_PDEATHSIG = 1
# How long a signal that was sent to the whole group is given to reach the witness.
_WITNESS_SECONDS = 0.1


class Supervisor:
    def __init__(self, command: Command, environment: Mapping[str, str]) -> None:
        """Starts the command. No fork follows, so threads may be started afterwards.

        If this raises, the command has not been started, and our signals are as they were.
        """
        try:
            self._process = self._start(command.words, environment)
        except OSError as error:
            if error.filename:  # it comes from the exec, and not from a fork or a pipe
                raise command.cannot_start(error) from None
            raise
        self.pid = self._process.pid

    def _start(self, words: list[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        if sys.platform == "win32":
            signal.signal(signal.SIGINT, lambda *_: None)
            return subprocess.Popen(words, env=environment)

        self._signals = signal.valid_signals() - {getattr(signal, it) for it in _NOT_FORWARDED}
        with contextlib.ExitStack() as undo:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            on_child = signal.signal(signal.SIGCHLD, lambda *_: None)  # if ignored, none may come
            undo.callback(signal.signal, signal.SIGCHLD, on_child)
            self._witness = undo.enter_context(contextlib.closing(_Witness()))
            prepare = partial(_as_if_started_directly, mask, on_child == signal.SIG_IGN)
            process = subprocess.Popen(words, env=environment, close_fds=False, preexec_fn=prepare)
            undo.pop_all()
        return process

    def wait(self) -> int:
        """The command's status: negative for a signal."""
        if sys.platform == "win32":
            return self._process.wait()
        with contextlib.closing(self._witness):
            while self._process.poll() is None:
                number = signal.sigwait(self._signals)
                if number != signal.SIGCHLD:
                    has_it = self._witness.has_had(number) and os.getpgid(self.pid) == os.getpgrp()
                    if not has_it:
                        self._process.send_signal(number)
        return self._process.returncode


def close_inherited_descriptors(keeps_stdout: bool) -> None:
    """All but standard error. If the command closes a pipe, the other end must see that at once."""
    inherited = set()
    with contextlib.suppress(FileNotFoundError):  # Windows, or a Linux with no /proc
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # the listing's own
                if os.get_inheritable(number):  # none that Python opens is
                    inherited.add(number)
    for number in inherited - {2, *[1] * keeps_stdout}:
        with open(os.devnull, "r+b", buffering=0) as nothing:  # the number stays taken
            os.dup2(nothing.fileno(), number)


class _Witness:
    """Ctrl-C and `killpg` reach the program themselves, and it must not get them twice. This process
    in the same group gets those too, and not one that was sent to the supervisor alone."""

    def __init__(self) -> None:
        (questions, self._ask), (self._answers, answer) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._ask)
                close_inherited_descriptors(keeps_stdout=False)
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
