"""Growth that is no leak: something fills up to 400 MiB. The variant says what."""

import mmap
import tempfile
from collections import deque
from functools import lru_cache

import numpy as np
from loop import KIB, options, watched

(what,) = options.variant
CAPACITY, ROW = 6400, 8 * KIB


class ReplayMemory:
    def __init__(self, capacity):
        self.capacity, self.transitions, self.position = capacity, [], 0

    def push(self, transition):
        if len(self.transitions) < self.capacity:
            self.transitions.append(None)
        self.transitions[self.position] = transition
        self.position = (self.position + 1) % self.capacity


@lru_cache(maxsize=CAPACITY)
def features(state):
    return np.full(ROW, float(state))


recent, memory = deque(maxlen=CAPACITY), ReplayMemory(CAPACITY)
if what == "array":
    observations = np.zeros((CAPACITY, ROW))
elif what == "shared":
    observations = np.ndarray((CAPACITY, ROW), buffer=mmap.mmap(-1, CAPACITY * ROW * 8))
elif what == "file":
    data = np.memmap(tempfile.TemporaryFile(dir="/var/tmp"), float, shape=(CAPACITY, ROW))  # noqa: SIM115
for step in watched(16 * KIB):
    if what in ("array", "shared"):
        observations[step % CAPACITY] = 1
    elif what == "deque":
        recent.append(np.ones(ROW))
    elif what == "list":
        memory.push((np.ones(ROW), step))
    elif what == "cache":
        features(step)
    elif what == "file":
        data[step % CAPACITY].sum()
