"""leakwatch's threads. They take no signal, set off no collection, and are never waited for long."""

from __future__ import annotations

import _thread
import contextlib
import importlib.util
import os
import signal
import sys
import threading  # also because the thread that first imports it is taken for the main one
import time
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from importlib.machinery import BuiltinImporter
from typing import Any

from leakwatch.probes.extension import AVAILABLE, native

# How long training waits for a disk, a terminal or a hook that may never answer.
PATIENCE_SECONDS = 3.0
# Raised by the thread's own instruction, so that no other can take them.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT", "SIGSYS")


def _unpatched_thread_module() -> Any:
    """gevent and eventlet turn threads into greenlets, which would run only when training yields."""
    if type(_thread.start_new_thread) is types.BuiltinFunctionType:
        return _thread
    spec = BuiltinImporter.find_spec("_thread")
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    BuiltinImporter.exec_module(module)
    return module


_unpatched = _unpatched_thread_module()
_start_new_thread = _unpatched.start_new_thread
get_ident: Callable[[], int] = _unpatched.get_ident
new_lock: Callable[[], _thread.LockType] = _unpatched.allocate_lock


def start_thread(function: Callable[[], object]) -> bool:
    """False if the process is out of threads, or is exiting.

    It is no `threading.Thread`, which the program would count, join and trace. It has every signal
    blocked, so that one which the program has blocked stays pending.
    """
    with contextlib.ExitStack() as restore, contextlib.suppress(RuntimeError):
        if hasattr(signal, "pthread_sigmask"):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            faults = {getattr(signal, name) for name in _FAULTS}
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        _start_new_thread(*((native.run_as_ours, (function,)) if AVAILABLE else (function, ())))
        return True
    return False


def _acquire(lock: _thread.LockType, seconds: float) -> bool:
    arguments = True, max(seconds, 0.0)
    return native.rest(lock.acquire, arguments) if AVAILABLE else lock.acquire(*arguments)


def _held_lock() -> _thread.LockType:
    lock = new_lock()
    lock.acquire()
    return lock


def sleep(seconds: float) -> None:
    _acquire(_held_lock(), seconds)


def forget_this_thread() -> None:
    """`logging` has `threading` list the thread that calls it, for good."""
    threading._active.pop(get_ident(), None)  # type: ignore[attr-defined]


class Errands:
    """Runs jobs in order on a thread that exists while there are any. Giving one never blocks.

    `when_idle` keeps the thread: it is called between jobs, and gives the seconds until it wants to
    be called again, or None to let the thread end.
    """

    def __init__(
        self,
        when_idle: Callable[[], float | None] = lambda: None,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> None:
        self._when_idle, self._patience_seconds = when_idle, patience_seconds
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._jobs: OrderedDict[Hashable, Callable[[], object]] = OrderedDict()
        self._wake_up, self._has_thread = _held_lock(), new_lock()
        self._thread: int | None = None
        self._busy_since: float | None = None
        self._escaped: Exception | None = None

    def submit(self, job: Callable[[], object], key: Hashable = None) -> None:
        """A job replaces any of the same key that is still waiting, so that none pile up."""
        if self._pid != os.getpid():  # a forked child has neither the thread nor its duties
            self._reset()
        self._jobs[object() if key is None else key] = job
        with contextlib.suppress(RuntimeError):
            self._wake_up.release()
        if self._has_thread.acquire(False) and not start_thread(self._run):
            try:
                self._do_jobs()
            finally:
                self._has_thread.release()

    def wait(self) -> None:
        """For the jobs given so far, unless one of them is stuck."""
        if self._pid != os.getpid() or self._thread == get_ident():
            return
        if self._has_thread.locked():
            is_done = _held_lock()
            deadline = (self._busy_since or time.monotonic()) + self._patience_seconds
            if deadline > time.monotonic():
                self.submit(is_done.release)
                is_done.acquire(True, max(deadline - time.monotonic(), 0))
        if self._escaped:
            escaped, self._escaped = self._escaped, None
            raise escaped

    def _do_jobs(self) -> None:
        while self._jobs:
            self._busy_since = time.monotonic()
            self._jobs.popitem(last=False)[1]()
        self._busy_since = None

    def _run(self) -> None:
        while True:
            self._thread = get_ident()
            try:
                self._do_jobs()
                self._busy_since = time.monotonic()
                seconds = self._when_idle()
            except Exception as error:  # noqa: BLE001 - a boundary lets one through only in tests
                self._escaped, seconds = error, None
                print("Exception in thread leakwatch", file=sys.stderr)
                sys.excepthook(type(error), error, error.__traceback__)
            self._busy_since = self._thread = None
            forget_this_thread()
            if seconds is not None:
                _acquire(self._wake_up, seconds)
                continue
            self._has_thread.release()
            if not (self._jobs and self._has_thread.acquire(False)):
                return
