"""A dict keyed by episode and agent, never pruned."""

import numpy as np
from loop import FIXED, KIB, watched


class Maze:
    def __init__(self):
        self.debug = {"trace": {}}

    def step(self, episode, agent):
        observation = np.ones(KIB)  # leaks
        self.debug["trace"].setdefault((episode, agent), []).append(observation)

    def reset(self):
        if FIXED:
            self.debug["trace"].clear()


env = Maze()
for step in watched(8 * KIB):
    env.step(step // 40, f"agent_{step % 2}")
    if step % 40 == 39:
        env.reset()
