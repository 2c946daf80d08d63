"""A fast leak in Python that hides a slower native one."""

import numpy as np
from loop import FIXED, KIB, watched
from simulator import library

frames = []
for _ in watched(16 * KIB):
    frames.append(np.ones(16 * KIB))  # leaks: python
    library.integrate(16 * KIB, FIXED)  # leaks: native
    if FIXED:
        frames.clear()
