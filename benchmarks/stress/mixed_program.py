"""Forks, takes signals, switches greenlets and starts watches, in an order that its seed decides.

usage: python -m benchmarks.stress.mixed_program FOLDER SEED FORKS SIGNALS [INGREDIENT ...]
"""

import collections
import faulthandler
import itertools
import os
import queue
import random
import shutil
import sys
import threading
import time
import traceback
import warnings
import zlib
from functools import partial
from pathlib import Path

from benchmarks.stress import events, locked_library
from benchmarks.stress.signals import Interrupter

# Of the actions, this share is interrupted by a signal.
INTERRUPTED_SHARE = 0.6
# Of the children, these shares grow enough to get a recorder's thread, and start their own watch.
GROWING_SHARE, WATCHING_SHARE = 0.05, 0.02
GREENLETS, MOST_NATIVE_DEPTH = 12, 6


def at_native_depth(depth, function):
    """Calls it beneath that many calls from C, as callbacks and event loops do."""
    return max([depth], key=lambda _: at_native_depth(depth - 1, function)) if depth else function()


class Actors:
    """Greenlets that allocate. Each is started at one depth of the C stack and resumed at others."""

    def __init__(self, generator):
        import greenlet

        self._random, self._new, self._main = generator, greenlet.greenlet, greenlet.getcurrent()
        self._actors = [self._new(self._act) for _ in range(GREENLETS)]
        self._kept = collections.deque(maxlen=100)

    def _act(self):
        while True:
            self._kept.append(bytes(40_000))
            self._main.switch()

    def switch(self):
        for _ in range(20):
            number = self._random.randrange(GREENLETS)
            if self._actors[number].dead:  # of a signal
                self._actors[number] = self._new(self._act)
            at_native_depth(self._random.randrange(MOST_NATIVE_DEPTH), self._actors[number].switch)


class Forker:
    """The forks of one thread."""

    def __init__(self, log, generator, guest):
        self._log, self._random, self._guest = log, generator, guest
        self._pids = []

    def fork(self):
        chance = self._random.random()
        # No bytecode runs between the fork and the keeping of its pid, so no signal can lose that.
        self._pids.extend(itertools.starmap(os.fork, [()]))
        if self._pids[-1] == 0:
            try:
                self._be_child(chance)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)

    def _be_child(self, chance):
        blocks = [bytearray(2**20) for _ in range(12 if chance < GROWING_SHARE else 1)]
        if self._guest and chance > 1 - WATCHING_SHARE:
            self._guest.watch_briefly()
        blocks.clear()

    def fork_and_wait(self, perform=lambda action: action()):
        """Returns whether there was a fork: a signal may come before it."""
        self._log.add(events.FORK_BEGAN)
        perform(self.fork)
        has_forked = bool(self._pids)
        if has_forked and (status := os.waitpid(self._pids.pop(), 0)[1]):
            self._log.add(events.CHILD_FAILED, f"status {os.waitstatus_to_exitcode(status)}")
        self._log.add(events.FORK_ENDED, has_forked)
        return has_forked


def allocate_in_python(generator):
    rows = [bytes(generator.randrange(30_000)) for _ in range(20)]
    zlib.crc32(b"".join(rows) + bytes(2**19))  # large enough for the recorder
    time.sleep(generator.uniform(0, 0.004))


def allocate_on_a_new_thread(generator):
    thread = threading.Thread(target=allocate_in_python, args=(generator,))
    thread.start()
    thread.join()


def load_and_unload(library, copy, generator):
    library.load_use_and_unload(os.fsencode(copy), generator.getrandbits(30))
    time.sleep(generator.uniform(0, 0.004))


class Program:
    def __init__(self, folder, seed, ingredients):
        self._seed, self._ingredients = seed, ingredients
        self._random, self._log = self._generator("main"), events.EventLog(folder)
        self._library = locked_library.load(folder)
        if "lock" in ingredients:
            locked_library.start_threads(self._library, seed)
        self._copy = shutil.copy(self._library._name, folder / "libcopy.so")
        self._guest = None
        if ingredients & {"watches", "sampler"}:  # only now, so its fork handlers run first
            from benchmarks.stress.guest import Guest

            self._guest = Guest()
        self._watcher = self._guest if "watches" in ingredients else None
        self._interrupter = Interrupter(self._library, self._log, self._generator("signals"))
        self._actors = Actors(self._generator("actors")) if "greenlets" in ingredients else None
        self._forker = Forker(self._log, self._generator("forks"), self._watcher)
        self._fork_requests, self._is_done = queue.SimpleQueue(), False
        self._forks_to_go = self._signals_to_go = 0

    def _generator(self, purpose):
        return random.Random(f"{self._seed} {purpose}")

    def run(self, forks, signals):
        self._forks_to_go, self._signals_to_go = forks, signals
        threads = [threading.Thread(target=work, daemon=True) for work in self._background_work()]
        for thread in threads:
            thread.start()
        rounds = (self._fork, self._fork_on_a_thread, self._switch, self._step, self._toggle_watch)
        while self._forks_to_go > 0 or self._signals_to_go > 0:
            self._random.choices(rounds, weights=(5, 2, 3, 4, 1))[0]()
            self._log.add(events.ROUND)
        self._is_done = True
        self._fork_requests.put(False)
        for thread in threads:
            thread.join()
        if self._watcher:
            self._watcher.end_watch()

    def _background_work(self):
        works = []
        if "threads" in self._ingredients:
            works += [allocate_in_python, allocate_on_a_new_thread]
        if "dlopen" in self._ingredients:
            works.append(partial(load_and_unload, self._library, self._copy))
        if "sampler" in self._ingredients:
            works.append(self._guest.sample_for_a_moment)
        repeated = (partial(self._repeat, it, self._generator(at)) for at, it in enumerate(works))
        return [*repeated, self._serve_fork_requests]

    def _repeat(self, work, generator):
        while not self._is_done:
            work(generator)

    def _serve_fork_requests(self):
        forker = Forker(self._log, self._generator("forks on a thread"), self._watcher)
        while self._fork_requests.get():
            forker.fork_and_wait()

    def _perform(self, action, usual_seconds):
        if self._signals_to_go > 0 and self._random.random() < INTERRUPTED_SHARE:
            self._signals_to_go -= self._interrupter.interrupt(action, usual_seconds)
        else:
            action()

    def _fork(self):
        if self._forks_to_go > 0:
            self._forks_to_go -= self._forker.fork_and_wait(lambda fork: self._perform(fork, 0.002))

    def _fork_on_a_thread(self):
        """That fork meets whatever this thread does next, such as starting a watch."""
        if self._forks_to_go > 0:
            self._forks_to_go -= 1
            self._fork_requests.put(True)

    def _switch(self):
        if self._actors:
            self._perform(self._actors.switch, 0.001)

    def _step(self):
        self._perform(self._watcher.step if self._watcher else int, 0.0005)

    def _toggle_watch(self):
        self._perform(self._watcher.start_or_end_watch if self._watcher else int, 0.01)
        if self._watcher:
            self._watcher.end_interrupted_watch()


def end_at_once(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main(folder, seed, forks, signals, *ingredients):
    faulthandler.enable()
    threading.excepthook = end_at_once
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, as is meant here
    sys.setswitchinterval(0.0002)
    Program(Path(folder), int(seed), set(ingredients)).run(int(forks), int(signals))


if __name__ == "__main__":
    main(*sys.argv[1:])
