"""A numba typed list that compiled code appends to."""

import numba
import numpy as np
from loop import FIXED, KIB, watched


@numba.njit
def remember(states):
    states.append(np.ones(2 * KIB))


visited = numba.typed.List([np.ones(1)])
for _ in watched(16 * KIB):
    remember(visited)  # leaks
    if FIXED:
        visited.pop()
