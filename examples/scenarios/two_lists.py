"""A recorder keeps each step's observation and action in two lists, which are one leak."""

import numpy as np
from loop import FIXED, KIB, watched


class Recorder:
    def __init__(self):
        self.observations, self.actions = [], []

    def record(self):
        self.observations.append(np.ones(10 * KIB, np.uint8))  # leaks
        self.actions.append(np.ones(6 * KIB, np.uint8))
        if FIXED:
            del self.observations[:-10], self.actions[:-10]


recorder = Recorder()
for _ in watched(16 * KIB):
    recorder.record()
