"""Tells a program that hangs from one that is only slow."""

import contextlib
import os
import signal
import subprocess
import time

HUNG = "hung"
# For faulthandler to print every thread's stack.
DUMP_SECONDS = 5


def wait_for_end(process, progress_file, hang_seconds):
    """Returns "status N", or HUNG once that file has not grown for `hang_seconds`.

    The process must lead a group of its own. One that hangs is aborted, with that group.
    """
    size, grew_at = None, time.monotonic()
    while time.monotonic() < grew_at + hang_seconds:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return f"status {process.wait(0.5)}"
        if size != (size := progress_file.stat().st_size):
            grew_at = time.monotonic()
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGABRT)
        process.wait(DUMP_SECONDS)
    return HUNG
