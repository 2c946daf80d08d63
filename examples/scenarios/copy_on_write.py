"""Forked loader workers read a data set of Python objects, and so copy it. Fixed, it is an array."""

from itertools import chain, repeat

import numpy as np
from loop import FIXED, KIB, watched
from torch.utils.data import DataLoader

captions = [f"caption {number} " * 20 for number in range(600_000)]
if FIXED:
    captions = np.array(captions, dtype=bytes)
loader = DataLoader(
    captions,
    1000,
    num_workers=2,
    collate_fn=len,
    multiprocessing_context="fork",
    persistent_workers=True,
)
for _ in zip(watched(32 * KIB), chain.from_iterable(repeat(loader)), strict=False):
    pass
