"""Searches at random for the gain of a controller, with a compiled simulator.
A gain that makes the system diverge is rejected with an exception."""

import random

import numba
import numpy as np
from pace import FIXED, steps

HORIZON = 10_000


@numba.njit
def check(state):
    if abs(state) > 1e6:
        raise ValueError("diverged")


@numba.njit
def simulate(gain):
    states = np.ones(HORIZON)  # leaks
    for t in range(1, HORIZON):
        states[t] = (1.5 - gain) * states[t - 1] + 0.01
        if FIXED and abs(states[t]) > 1e6:
            return np.inf
        check(states[t])
    return np.abs(states).mean()


best = simulate(1.0)
for _step in steps(pause=0.05):
    for _ in range(4):
        try:
            cost = simulate(random.uniform(0, 1.5))  # leaks
        except ValueError:
            continue
        best = min(best, cost)
