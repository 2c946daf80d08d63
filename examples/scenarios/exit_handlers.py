"""A simulator that is made for each episode, and registers its `close` with `atexit`."""

import atexit

import numpy as np
from loop import FIXED, KIB, watched


class Simulator:
    def __init__(self):
        self.grid = np.ones(8 * KIB)  # leaks
        atexit.register(self.close)

    def close(self):
        if FIXED:
            atexit.unregister(self.close)


for _ in watched(64 * KIB):
    Simulator().close()
