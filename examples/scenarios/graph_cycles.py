"""Small losses in cycles, with the collector off. The memory is in their graphs, out of sight."""

import gc

import torch
from loop import FIXED, KIB, watched

weights = torch.ones(16 * KIB, requires_grad=True)


class Step:
    def __init__(self):
        self.loss = weights.tanh().sum()  # leaks
        self.on_done = None if FIXED else self.close

    def close(self):
        pass


gc.disable()
for _ in watched(64 * KIB):
    Step()
