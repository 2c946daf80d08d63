"""A simulator made at each reset and kept: Python's part is tiny, and the native part is not."""

from loop import FIXED, KIB, watched
from simulator import library


class Simulator:
    def __init__(self):
        self.world = library.world_open(128 * KIB)  # leaks

    def __del__(self):
        library.world_close(self.world)


class Robot:
    def __init__(self):
        self.simulators = []

    def reset(self):
        if FIXED:
            self.simulators.clear()
        self.simulators.append(Simulator())


env = Robot()
for _ in watched(128 * KIB):
    env.reset()
