"""leakwatch's threads. They receive no signals, trigger no collection, and are never waited for long.

On the program's threads, any instruction may raise the program's own exception, from a signal
handler for instance. So our code there catches nothing, holds no lock, and is safe to interrupt
anywhere. It hands the work to one of our threads, and waits.
"""

from __future__ import annotations

import _queue
import _thread
import contextlib
import importlib.util
import math
import os
import signal
import sys
import threading  # imported here, since the first thread to import it counts as the main one
import time
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from importlib.machinery import BuiltinImporter
from typing import Any

from leakwatch.support.clock import real_seconds
from leakwatch.support.extension import AVAILABLE, native

# How long training waits for a disk, a terminal or a hook that may never answer.
PATIENCE_SECONDS = 3.0
# Waits are cut into slices: a signal interrupts a lock's wait, but an asynchronous exception does not.
WAIT_SLICE_SECONDS = 0.1
# These signals come from the thread's own instructions, so they must stay unblocked.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT", "SIGSYS")


def _unpatched_thread_module() -> Any:
    """The real `_thread`: gevent and eventlet replace threads with greenlets, which training can starve."""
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
Lock = _thread.LockType
new_lock: Callable[[], _thread.LockType] = _unpatched.allocate_lock


def start_thread(function: Callable[[], object]) -> bool:
    """Starts a thread. Returns False if the process is out of threads, or is exiting.

    It is not a `threading.Thread`, which the program would count, join and trace. It blocks all
    signals, so that a signal which the program has blocked stays pending.
    """
    if AVAILABLE:
        return native.start_thread(function)
    with contextlib.ExitStack() as restore, contextlib.suppress(RuntimeError):
        if hasattr(signal, "pthread_sigmask"):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            faults = {getattr(signal, name) for name in _FAULTS}
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        _start_new_thread(function, ())
        return True
    return False


def _held_lock() -> _thread.LockType:
    lock = new_lock()
    lock.acquire()
    return lock


def _wait_for(lock: _thread.LockType, deadline: float) -> None:
    pid = os.getpid()  # a signal handler may fork, and its child has no thread to wait for
    while (left := deadline - time.monotonic()) > 0 and os.getpid() == pid:
        if lock.acquire(True, min(left, WAIT_SLICE_SECONDS)):
            return


class Sleeper:
    """An interruptible sleep for one of our threads, during which it runs calls for other threads."""

    def __init__(self) -> None:
        # Putting None ends the sleep. gevent patches `queue.SimpleQueue`, but not `_queue`.
        self._calls: _queue.SimpleQueue[Callable[[], object] | None] = _queue.SimpleQueue()
        self._asleep_in: int | None = None  # the pid, while the thread sleeps

    def sleep(self, seconds: float) -> None:
        deadline, self._asleep_in = time.monotonic() + real_seconds(seconds), os.getpid()
        try:
            while call := self._next_call(max(deadline - time.monotonic(), 0.0)):
                call()
        finally:
            self._asleep_in = None
        while not self._calls.empty():  # calls that arrived just as the sleep ended
            if call := self._calls.get():
                call()

    def _next_call(self, seconds: float) -> Callable[[], object] | None:
        get = self._calls.get
        # This resets the queue's lock. Otherwise, up to Python 3.12, a wait whose time is over just
        # as it begins would go on until the next call.
        with contextlib.suppress(_queue.Empty):
            return get(False)
        try:
            return native.call_while_idle(get, (True, seconds)) if AVAILABLE else get(True, seconds)
        except _queue.Empty:
            return None

    def wake(self) -> None:
        """Ends the present sleep, or else the next."""
        self._calls.put(None)

    def call_if_asleep(self, function: Callable[[], object], patience_seconds: float) -> None:
        """Runs `function` on the sleeping thread and waits for it. Does nothing if that thread is busy."""
        if self._asleep_in == os.getpid():
            is_done = _held_lock()
            self._calls.put(function)
            self._calls.put(is_done.release)
            if self._asleep_in:
                _wait_for(is_done, time.monotonic() + patience_seconds)


def sleep(seconds: float) -> None:
    Sleeper().sleep(seconds)


def _hide_from_threading() -> None:
    """Removes the permanent entry that `threading` makes for a foreign thread that uses `logging`."""
    threading._active.pop(get_ident(), None)  # type: ignore[attr-defined]


class BackgroundThread:
    """Runs jobs in order, on a thread that exists only while there are any. `submit` never blocks.

    `when_idle` is called between jobs. It returns the seconds until it wants to be called again,
    which keeps the thread alive, or None to let the thread end.
    """

    def __init__(
        self,
        when_idle: Callable[[], float | None] = lambda: None,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> None:
        self._when_idle, self._patience_seconds = when_idle, patience_seconds
        self._reset()

    def _reset(self) -> None:
        self._jobs: OrderedDict[Hashable, Callable[[], object]] = OrderedDict()
        self.sleeper = Sleeper()
        # A new thread tries to take `_has_thread`, and then releases `_is_starting`.
        self._has_thread, self._is_starting = new_lock(), new_lock()
        self._thread: int | None = None
        self._busy_since: float | None = None
        self._uncaught: Exception | None = None
        self._pid = os.getpid()

    def submit(self, job: Callable[[], object], key: Hashable = None) -> None:
        """A job replaces a waiting job with the same key, so that jobs do not pile up."""
        if self._pid != os.getpid():  # a forked child inherits neither the thread nor its jobs
            self._reset()
        self._jobs[object() if key is None else key] = job
        if self._is_starting.locked():
            return
        if self._has_thread.locked():
            if self._busy_since is None:  # a busy thread looks for jobs before it sleeps
                self.sleeper.wake()
        elif start_thread(partial(self._run, is_starting := _held_lock())):
            self._is_starting = is_starting
        elif self._has_thread.acquire(False):  # out of threads, maybe from a leak: run it here
            try:
                self._do_jobs()
            finally:
                self._busy_since = None
                self._has_thread.release()

    def wait(self, at_most_seconds: float = math.inf) -> None:
        """Waits for the jobs submitted so far, and gives up if one of them is stuck."""
        if self._pid != os.getpid() or self._thread == get_ident():
            return
        if self._jobs or self._has_thread.locked():
            now, is_done = time.monotonic(), _held_lock()
            deadline = (self._busy_since or now) + self._patience_seconds
            if deadline > now:
                self.submit(is_done.release)
                _wait_for(is_done, min(deadline, now + at_most_seconds))
        if self._uncaught:
            uncaught, self._uncaught = self._uncaught, None
            raise uncaught

    def _do_jobs(self) -> None:
        while self._jobs:
            self._busy_since = time.monotonic()
            self._jobs.popitem(last=False)[1]()
        self._busy_since = None

    def _run(self, is_starting: _thread.LockType) -> None:
        is_the_only_thread = self._has_thread.acquire(False)
        is_starting.release()
        while is_the_only_thread:
            while self._work():
                pass
            self._has_thread.release()
            is_the_only_thread = bool(self._jobs) and self._has_thread.acquire(False)

    def _work(self) -> bool:
        """One round of jobs, idle work and sleep. False if the thread may end."""
        self._thread = get_ident()
        try:
            self._do_jobs()
            self._busy_since = time.monotonic()
            seconds = self._when_idle()
            self._busy_since = None
            if seconds is not None and not self._jobs:
                _hide_from_threading()
                self.sleeper.sleep(seconds)
        except Exception as error:  # noqa: BLE001 - a boundary lets one through only in tests
            self._uncaught, seconds = error, None
            print("Exception in thread leakwatch", file=sys.stderr)
            sys.excepthook(type(error), error, error.__traceback__)
        self._busy_since = self._thread = None
        _hide_from_threading()
        return seconds is not None
