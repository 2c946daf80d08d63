"""A full ring that turns over ten times as many bytes as the leak beside it."""

import numpy as np
from loop import FIXED, KIB, watched

ring = [np.ones(10 * KIB) for _ in range(4000)]
log = []
for step in watched(8 * KIB):
    ring[step % len(ring)] = np.ones(10 * KIB)
    log.append(np.ones(KIB))  # leaks
    if FIXED:
        log.clear()
