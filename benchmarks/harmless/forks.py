"""Forks the main thread while other threads allocate."""

import contextlib
import posix  # gevent patches the functions of `os`, so that they run its event loop

from benchmarks.stress import locked_library

FORKS = "the forks"


def start_allocating_threads():
    """They are in C, so a test that counts or patches Python's threads does not see them.

    Their library must have been built in the working folder.
    """
    locked_library.start_threads(locked_library.load(posix.getcwd()), seed=0)


def fork_and_wait(record):
    if (pid := posix.fork()) == 0:
        bytearray(2**20)  # large enough for the flight recorder
        posix._exit(0)
    status = 0
    with contextlib.suppress(ChildProcessError):  # gevent's event loop reaps every child
        status = posix.waitpid(pid, 0)[1]
    record(FORKS, "failed" if status else "passed", f"a child's wait status was {status}")
