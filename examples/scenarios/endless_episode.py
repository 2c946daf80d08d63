"""An episode that never ends, so that no step is ever counted."""

import numpy as np
from loop import FIXED, KIB, paced

from leakwatch import LeakWatch


def play_episode():
    trajectory = []
    for step in paced(8 * KIB):
        trajectory.append(np.ones(KIB))  # leaks
        if FIXED and step % 100 == 99:
            trajectory = []


with LeakWatch() as watch:
    play_episode()
    watch.step()
