"""Starts and stops the sampler and the recorder while threads allocate, libraries load and the process forks.

`python -m benchmarks.churn CYCLES [tracemalloc | cprofile]`. Every cycle checks a known total.
"""

import _ctypes
import contextlib
import cProfile
import ctypes
import json
import os
import shutil
import struct
import sys
import tempfile
import threading
import time
import tracemalloc
import warnings
import zlib

from examples.scenarios.simulator import library, module
from leakwatch.probes import _native as native

# At 256 times the interval it is sampled for certain. Python's own arenas have exactly 1 MiB.
BLOCK = 2**20 + 64
cycles, beside = int(sys.argv[1]), sys.argv[2:]
is_done, failures = threading.Event(), []
threading.excepthook = failures.append
warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, which is the point
sys.setswitchinterval(0.0002)


def allocate_in_python():
    grown = bytearray()
    for size in range(200):
        grown += str(size).encode() * size
    assert zlib.decompress(zlib.compress(grown, 1)) == grown


def allocate_natively():
    library.integrate(20_000, True)
    library.render(65_536, True)
    module.step(50_000, True)
    library.world_close(library.world_open(10_000))


def load_a_library():
    _ctypes.dlclose(ctypes.CDLL(copy)._handle)
    time.sleep(0.002)


def fork():
    if (pid := os.fork()) == 0:
        library.integrate(BLOCK, True)
        os._exit(bool(native.live_sites()))  # a child starts with no trace
    assert os.waitpid(pid, 0)[1] == 0
    time.sleep(0.02)


def repeat(work):
    while not is_done.is_set():
        work()


def live_bytes(address):
    blocks = struct.iter_unpack("QQfI8x", native.live_blocks())
    return sum(size * weight for at, size, weight, _ in blocks if at == address)


def is_recorded():
    return any(site["largest"] == BLOCK for site in json.loads(native.record_now())["sites"])


with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
    copy = shutil.copy(library._name, folder)
    library.start_solver(30_000, 50, True)
    works = [allocate_in_python, allocate_natively, load_a_library]
    if "sanitizers" not in beside:  # GCC 12's AddressSanitizer leaves its own locks held in a child
        works.append(fork)
    threads = [threading.Thread(target=repeat, args=(work,)) for work in works]
    for thread in threads:
        thread.start()
        stack.callback(thread.join)
    stack.callback(is_done.set)
    if "cprofile" in beside:
        stack.enter_context(cProfile.Profile())
    if "tracemalloc" in beside:
        tracemalloc.start()
    allocator = ctypes.PyDLL(None)
    allocator.PyMem_Malloc.restype = ctypes.c_void_p
    stack.callback(native.stop_recording)
    for cycle in range(cycles):
        native.arm(4096, 60.0)
        native.start_recording(os.fsencode(folder), True)
        address = allocator.PyMem_Malloc(BLOCK)
        assert round(live_bytes(address)) == BLOCK, cycle
        assert is_recorded(), cycle
        assert native.renew(4096, 60.0), cycle
        allocator.PyMem_Free(ctypes.c_void_p(address))
        assert live_bytes(address) < BLOCK, cycle  # another thread may have the address by now
        assert not is_recorded(), cycle
        if cycle % 2:  # the hooks go, or stay for the recorder alone
            native.stop_recording()
        native.disarm()
assert not failures, failures
print(f"{cycles} cycles")
