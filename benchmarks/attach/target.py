"""A program to attach to, which knows nothing of leakwatch: `python target.py KIND`.

It repeats one seeded epoch. Between two steps it obeys its standard input: `state` prints what a
guest might have changed, and one of `ENDINGS` prints the epochs' distinct results and exits.
"""

import _thread
import atexit
import ctypes
import faulthandler
import gc
import hashlib
import json
import os
import random
import select
import signal
import sys
import threading
import time
import tracemalloc

ENDINGS = ("return", "sys.exit", "os._exit", "exception")
# The pause after each step, so that most of the machine's time goes on attaching.
REST_SECONDS = 0.004
SIGNAL_SECONDS = 0.0005
LONGEST_BLOCK_SECONDS = 0.15
LONGEST_EXIT_STEPS = 50
# The worker is replaced this often, so that some are older than a watch and some younger.
WORKER_SECONDS = 1.0

state_readers = {}  # what a kind of target adds to `state`
counts = {"raised": 0, "caught": 0}


def training():
    import numpy as np

    while True:
        np.random.seed(0)
        random.seed(0)
        weights, replay = np.random.randn(16, 16), []
        for _ in range(20):
            replay.append({"batch": np.random.randn(32, 16)})
            batch = random.choice(replay)["batch"]
            weights -= 0.01 * batch.T @ np.tanh(batch @ weights)
            yield weights.tobytes()
        yield None


def torch_training():
    import torch

    torch.set_num_threads(1)
    optimizers = torch.optim.Optimizer, torch.optim.SGD
    state_readers["methods"] = lambda: [
        [name for name, it in vars(owner).items() if "leakwatch" in type(it).__module__]
        for owner in (*optimizers, torch.utils.data.DataLoader, torch.nn.Module, torch.Tensor)
    ]
    while True:
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.randn(160, 8), torch.randn(160, 1))
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for inputs, wanted in torch.utils.data.DataLoader(data, 4, shuffle=True, num_workers=1):
            optimizer.zero_grad()
            loss = (model(inputs) - wanted).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()
        yield None


def compute(seed):
    generator = random.Random(seed)
    return sum(sorted(generator.randrange(50) for _ in range(50))[::2]) % 100


def forking():
    import multiprocessing
    import subprocess
    import warnings

    # From Python 3.12 a fork warns of any other thread, and so of the watch's. See docs/limits.md.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    context = multiprocessing.get_context("fork")

    def serve(pipe):
        while (seed := pipe.recv()) is not None:
            pipe.send(allocators() if seed == "allocators" else compute(seed))

    def ask(question):
        ours.send(question)
        return ours.recv()

    state_readers["worker's allocators"] = lambda: ask("allocators")
    ours, theirs = context.Pipe()
    while True:
        worker = context.Process(target=serve, args=(theirs,), daemon=True)
        worker.start()
        replace_at = time.monotonic() + WORKER_SECONDS
        while time.monotonic() < replace_at:
            for seed in range(3):
                if not (child := os.fork()):
                    import dataclasses  # noqa: F401 - the parent's guest may have been importing it

                    os._exit(compute(seed))
                yield os.waitpid(child, 0)[1]
                for _ in range(4):
                    yield ask(seed)
            yield subprocess.check_output(["echo", "from a subprocess"])
            yield None
        ours.send(None)
        worker.join()
        assert worker.exitcode == 0
        worker.close()


class Preempted(TimeoutError):
    pass


def signals():
    """A timer's handler raises once in each step, and each of those must be caught."""
    may_raise = False

    def handle(number, frame):
        nonlocal may_raise
        if may_raise:
            may_raise = False
            counts["raised"] += 1
            raise Preempted

    def work_until_interrupted(seed):
        """On Python 3.13, a `try` around this loop would miss what is raised at its jump back."""
        nonlocal may_raise
        may_raise = True
        while may_raise:
            compute(seed)
            time.sleep(0.0001)

    signal.signal(signal.SIGALRM, handle)
    while True:
        for seed in range(10):
            signal.setitimer(signal.ITIMER_REAL, SIGNAL_SECONDS, SIGNAL_SECONDS)
            try:
                work_until_interrupted(seed)
            except Preempted:
                counts["caught"] += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            yield compute(seed)
        yield None


def blocked():
    lengths, (reader, writer) = random.Random(0), os.pipe()
    while True:
        seconds = lengths.uniform(0, LONGEST_BLOCK_SECONDS)
        began = time.monotonic()
        time.sleep(seconds)
        yield time.monotonic() - began >= seconds
        for blocks_in_read in (False, True):
            thread = threading.Timer(seconds, os.write, (writer, b"x"))
            thread.start()
            if not blocks_in_read:
                thread.join()
            byte = os.read(reader, 1)
            thread.join()
            yield byte
        yield None


def exiting():
    """Its exit takes a while, as that of a program does which uploads its logs."""

    def clean_up():
        for seed in range(random.SystemRandom().randrange(LONGEST_EXIT_STEPS)):
            compute(seed)
            time.sleep(REST_SECONDS)

    atexit.register(clean_up)
    while True:
        yield from map(compute, range(3))
        yield None


KINDS = {
    "training": training,
    "torch": torch_training,
    "forking": forking,
    "signals": signals,
    "blocked": blocked,
    "exiting": exiting,
}


def allocators():
    """The functions of Python's three allocators, and of its allocator of arenas."""
    found = [(ctypes.c_size_t * 5)() for _ in range(4)]
    for domain in range(3):
        ctypes.pythonapi.PyMem_GetAllocator(domain, found[domain])
    ctypes.pythonapi.PyObject_GetArenaAllocator(found[3])
    return [list(each) for each in found]


def state():
    return {
        "sys.path": sys.path,
        "sys.meta_path": list(map(id, sys.meta_path)),
        "environment": dict(os.environ),
        "collector": [gc.isenabled(), gc.get_threshold(), len(gc.callbacks), gc.get_debug()],
        "signal handlers": [repr(signal.getsignal(each)) for each in signal.valid_signals()],
        "signal mask": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        "trace functions": repr([sys.gettrace(), sys.getprofile(), threading.gettrace()]),
        "error hooks": list(map(id, (sys.excepthook, sys.unraisablehook, threading.excepthook))),
        "switch interval": sys.getswitchinterval(),
        "tracemalloc": tracemalloc.is_tracing(),
        "allocators": allocators(),
        "threading's list": [each.name for each in threading.enumerate() if "Dummy" in each.name],
        "main thread": threading.main_thread().ident == _thread.get_ident(),
        **{name: read() for name, read in state_readers.items()},
    }


def say(value):
    print(json.dumps(value), flush=True)


def main(kind):
    faulthandler.enable()
    results, digest = set(), hashlib.sha256()
    for value in KINDS[kind]():
        digest.update(repr(value).encode())
        if value is None:  # the epoch's end
            if not results:
                say("ready")
            results.add(digest.hexdigest())
            digest = hashlib.sha256()
        if select.select([0] if results else [], [], [], REST_SECONDS)[0]:
            order = os.read(0, 16).decode().strip() or "return"
            if order != "state":
                break
            say(state())
    say({"results": sorted(results), **counts})
    if order == "sys.exit":
        sys.exit(3)
    if order == "os._exit":
        os._exit(4)
    if order == "exception":
        raise LookupError("the program's own")


if __name__ == "__main__":
    main(sys.argv[1])
