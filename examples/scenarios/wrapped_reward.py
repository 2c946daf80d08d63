"""A reward function that each reset wraps around the last one, instead of the first."""

import numpy as np
from loop import FIXED, KIB, watched


class Task:
    def __init__(self):
        self.reward = self.plain_reward = lambda: 0.0

    def reset(self):
        inner = self.plain_reward if FIXED else self.reward
        bonus = np.ones(KIB)  # leaks
        self.reward = lambda: inner() + bonus[0]


task = Task()
for _ in watched(8 * KIB):
    task.reset()
