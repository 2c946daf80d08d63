"""Threads, descriptors, shared memory or child processes that are never closed: five a second."""

import mmap
import os
import socket
import subprocess
import threading

from loop import FIXED, MIB, options, watched

(what,) = options.variant
SIZE = MIB // 5
kept = []


def poll(done):
    done.wait()


for _ in watched(SIZE):
    if what == "threads":
        thread = threading.Thread(target=poll, args=(done := threading.Event(),), daemon=True)
        thread.start()  # leaks: threads
        close = lambda: (done.set(), thread.join())  # noqa: B023, E731
    elif what == "files":
        descriptor = os.open(__file__, os.O_RDONLY)  # leaks: files
        close = lambda: os.close(descriptor)  # noqa: B023, E731
    elif what == "sockets":
        kept.append(socket.socket())  # leaks: sockets
        close = lambda: kept.pop().close()  # noqa: E731
    elif what == "shared":
        kept.append(mmap.mmap(-1, SIZE))  # leaks: shared
        kept[-1].write(bytes(SIZE))
        close = lambda: kept.pop().close()  # noqa: E731
    elif what == "processes":
        child = subprocess.Popen(["sleep", "60"])  # leaks: processes
        close = lambda: (child.kill(), child.wait())  # noqa: B023, E731
    if FIXED:
        close()
