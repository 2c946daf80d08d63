"""A video is kept at each evaluation, under a saw-tooth of rollouts."""

import numpy as np
from loop import FIXED, KIB, MIB, watched

videos, rollout = [], []
for step in watched(16 * KIB):
    rollout.append(np.ones(64 * KIB))
    if step % 100 == 99:
        rollout.clear()
    if step % 256 == 255:
        videos.append(np.ones(4 * MIB, np.uint8))  # leaks
        if FIXED:
            del videos[:-1]
