"""HDF5 files in memory, one for each episode, never closed."""

import h5py
import numpy as np
from loop import FIXED, KIB, watched

open_files, frames = {}, np.ones(16 * KIB)
for episode in watched(700 * KIB):
    open_files[episode] = h5py.File(str(episode), "w", driver="core", backing_store=False)  # leaks
    open_files[episode]["frames"] = frames  # leaks
    if FIXED:
        del open_files[episode]
