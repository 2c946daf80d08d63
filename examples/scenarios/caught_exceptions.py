"""Caught exceptions are kept, with their frames and all their locals."""

import numpy as np
from loop import FIXED, KIB, watched


def simulate():
    contacts = np.ones(4 * KIB)  # leaks
    raise ArithmeticError(f"{len(contacts)} contacts did not converge")


failures = []
for _ in watched(32 * KIB):
    try:
        simulate()
    except ArithmeticError as error:
        failures.append(str(error) if FIXED else error)
