"""Stops a program that has no callback, as Ctrl-C would."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from leakwatch.support.background import BackgroundThread
from leakwatch.support.clock import timestamp
from leakwatch.support.files import read_plain, refuse_planted_links, write_bytes

LOOK_SECONDS = 0.25


def interrupt_main_thread() -> None:
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as a shell's `&` leaves it
        thread = ctypes.c_ulong(threading.main_thread().ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))
    elif sys.platform == "win32":  # there, `os.kill` ends a process at once
        _thread.interrupt_main()
    else:  # a real signal also ends a wait
        os.kill(os.getpid(), signal.SIGINT)


class StopSignal:
    """A file in a job's folder, by which a rank that stops has the others stop too."""

    def __init__(self, folder: Path, on_stop: Callable[[], None]) -> None:
        self._path, self._on_stop, self._since = folder / ".leakwatch.stop", on_stop, timestamp()
        self._is_closed = False
        self._background = BackgroundThread(self._look)  # the disk may hang
        self._background.submit(lambda: None)

    def give(self) -> None:
        """Waits for the disk, since this process may be gone soon after."""
        self._background.submit(self._write)
        self._background.wait()

    def close(self) -> None:
        self._is_closed = True

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            refuse_planted_links(self._path.parent)
            write_bytes(self._path, str(timestamp()).encode())

    def _look(self) -> float | None:
        with contextlib.suppress(OSError, ValueError):
            if float(read_plain(self._path)) > self._since:  # otherwise an earlier job's
                self._on_stop()
                return None
        return None if self._is_closed else LOOK_SECONDS
