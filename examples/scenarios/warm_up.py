"""No leak: an import, a table, an optimiser's state and an evaluation each raise memory once."""

import importlib

import numpy as np
from loop import KIB, MIB, watched

for step in watched(16 * KIB):
    if step == 60:
        importlib.import_module("matplotlib.pyplot")
    elif step == 250:
        table = [str(number) for number in range(200_000)]
    elif step == 400:
        moments = np.ones(2 * MIB)
    elif step == 600:
        evaluation = np.ones(2 * MIB)
