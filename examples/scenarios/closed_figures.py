"""Figures that are drawn and closed, whose cycles keep their pixels until a full collection."""

import gc

import matplotlib.pyplot as plt
import torch  # noqa: F401 - among this many objects, full collections are rare
from loop import FIXED, MIB, watched

plt.switch_backend("agg")
for _ in watched(1.5 * MIB):
    figure, axes = plt.subplots()
    figure.canvas.draw()  # leaks
    plt.close(figure)
    if FIXED:
        gc.collect()
