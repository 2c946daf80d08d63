"""A pyplot figure for each evaluation, never closed."""

import matplotlib
import matplotlib.pyplot as plt
from loop import FIXED, KIB, watched

matplotlib.use("agg")
matplotlib.rcParams["figure.max_open_warning"] = 0
for step in watched(250 * KIB):
    figure, axes = plt.subplots()  # leaks
    axes.plot([0, step])
    if FIXED:
        plt.close(figure)
