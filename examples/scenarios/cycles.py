"""Large arrays in cycles that live long enough to reach the collector's oldest generation.

With the variant `disabled`, the collector is off instead.
"""

import gc
from collections import deque

import torch
from loop import FIXED, KIB, options, watched


class Episode:
    def __init__(self):
        self.frames = torch.ones(16 * KIB)  # leaks
        self.on_done = None if FIXED else self.close

    def close(self):
        pass


if "disabled" in options.variant:
    gc.disable()
recent = deque(maxlen=3)
for _ in watched(64 * KIB):
    recent.append(Episode())
    if gc.isenabled():
        gc.collect(1)  # as a program that makes many small objects sets off by itself
