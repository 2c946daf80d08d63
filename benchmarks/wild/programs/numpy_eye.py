"""Encodes a grid world's cells as one-hot rows of an identity matrix.

NumPy loses an iterator at each assignment through `.flat`, and `np.eye` makes one.
"""

import numpy as np
from pace import steps

CELLS = 16


def one_hot(cell):
    return np.eye(CELLS, dtype=np.float32)[cell]  # leaks


visits = np.zeros(CELLS)
for step in steps(pause=0.01):
    for env in range(4):
        visits += one_hot((step + env) % CELLS)
