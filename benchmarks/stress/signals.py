"""Interrupts an action with a signal whose handler raises, and sees whether the error arrives."""

import ctypes
import logging
import os
import signal
import sys
import time
from functools import partial

from benchmarks.stress import events


class Preempted(Exception):
    pass


class SpotInstanceLost(OSError):
    pass


# The program's own kinds, those that end it, and those that a library is likely to catch.
ERRORS = (
    *(Preempted, SpotInstanceLost, KeyboardInterrupt, SystemExit),
    *(TimeoutError, InterruptedError, FileNotFoundError, PermissionError),
    *(RuntimeError, ValueError, KeyError, AttributeError, ImportError, MemoryError),
)
SIGNALS = (signal.SIGALRM, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
HARNESS_FOLDER = os.path.dirname(__file__)


class Interrupter:
    """One signal is under way at a time, so the harness's own code is never interrupted twice."""

    def __init__(self, library, log, generator):
        self._log, self._random = log, generator
        self._send_after = ctypes.PyDLL(library._name).send_signal_after
        self._error = self._landed_in = None
        self._is_unraisable = False
        # Programs give all of these kinds of callable as handlers.
        handlers = (lambda number, frame: self(number, frame), self.__call__, partial(self), self)
        for number, handler in zip(SIGNALS, handlers, strict=True):
            signal.signal(number, handler)
        sys.unraisablehook = self._note_unraisable

    def __call__(self, number, frame):
        places = []
        while frame and not frame.f_code.co_filename.startswith(HARNESS_FOLDER):
            places.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        self._landed_in = places
        raise self._error

    def _note_unraisable(self, unraisable):
        """From Python 3.13, `logging`'s hook may fail again as it cleans up after the error."""
        error = unraisable.exc_value
        if error and self._error and self._error in (error, error.__context__):
            self._is_unraisable = True

    def interrupt(self, action, within_seconds):
        """Returns whether the signal counts: it does not if Python itself dropped the error.

        Most signals come early, since an action soon begins to wait for another thread.
        """
        self._error = self._random.choice(ERRORS)("from the handler")
        self._landed_in, self._is_unraisable, arrived = None, False, None
        number = self._random.choice(SIGNALS)
        nanoseconds = 1 + int(1e9 * within_seconds * self._random.random() ** 2)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            self._send_after(number, ctypes.c_long(nanoseconds))
            action()
            while self._landed_in is None:  # a handler that never runs shows as a hang
                time.sleep(0.001)
        except BaseException as error:
            if self._landed_in is None:
                raise
            arrived = error
        event, detail = self._judge(arrived)
        self._log.add(event, detail)
        if any(f"{os.sep}leakwatch{os.sep}" in file for file, _, _ in self._landed_in):
            self._log.add(events.SIGNAL_IN_LEAKWATCH)
        if signal.pthread_sigmask(signal.SIG_SETMASK, mask) != mask:
            self._log.add(events.MASK_CHANGED, self._describe())
        if event != events.SIGNAL_DROPPED_BY_PYTHON:
            return True
        while logging._lock._is_owned():  # the hook was cut short before it released this
            logging._lock.release()
        return False

    def _judge(self, arrived):
        if arrived is self._error:
            return events.SIGNAL_CAUGHT, ""
        if arrived is not None:
            return events.SIGNAL_LOST, f"became {arrived!r}: {self._describe()}"
        if self._was_in_loggings_fork_hook():
            return events.SIGNAL_DROPPED_BY_PYTHON, ""
        return events.SIGNAL_LOST, f"swallowed: {self._describe()}"

    def _was_in_loggings_fork_hook(self):
        """Python drops whatever a fork hook raises. `logging` has the only hooks that the bare
        program's parent runs, and only `os.fork` leads there with no frame in between."""
        files = {file for file, _, _ in self._landed_in}
        return self._is_unraisable and files == {logging.__file__}

    def _describe(self):
        places = (f"{os.path.basename(file)}:{line} {name}" for file, line, name in self._landed_in)
        return f"{type(self._error).__name__} in {' < '.join(places) or 'the program'}"
