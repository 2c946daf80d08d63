"""A numba function that raises, and so does not free the array that it has made."""

import contextlib

import numba
import numpy as np
from loop import FIXED, KIB, watched


@numba.njit
def check(force):
    if force > 1:
        raise ValueError("diverged")


@numba.njit
def simulate(force):
    states = np.ones(8 * KIB)
    if FIXED and force > 1:
        return np.inf
    check(force)
    return states.sum()


simulate(0)
for _ in watched(64 * KIB):
    with contextlib.suppress(ValueError):
        simulate(2)  # leaks
