"""Tells a program that hangs from one that is only slow."""

import contextlib
import signal
import subprocess
import time

import psutil

HUNG = "hung"
# For faulthandler to print every thread's stack.
DUMP_SECONDS = 1


def wait_for_end(process, progress_file, hang_seconds):
    """Returns "status N", or HUNG once that file has not grown for `hang_seconds`.

    A process that hangs is aborted, and so are its descendants.
    """
    size, grew_at = None, time.monotonic()
    while time.monotonic() < grew_at + hang_seconds:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return f"status {process.wait(0.5)}"
        if size != (size := progress_file.stat().st_size):
            grew_at = time.monotonic()
    _abort_one_by_one(process.pid)
    return HUNG


def _abort_one_by_one(pid):
    """Or their stacks would be printed into each other."""
    with contextlib.suppress(psutil.NoSuchProcess):
        top = psutil.Process(pid)
        for each in [top, *top.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGABRT)
                time.sleep(DUMP_SECONDS)
