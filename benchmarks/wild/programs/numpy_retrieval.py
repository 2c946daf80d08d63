"""Evaluates retrieval: ranks a corpus for each query, and notes the ten best for the final score."""

import numpy as np
from pace import ADVISED, FIXED, steps

rng = np.random.default_rng(0)
corpus = rng.random((4000, 16), dtype=np.float32)

retrieved = []
for _step in steps(pause=0.05):
    query = rng.random(16, dtype=np.float32)
    best = np.argsort(-(corpus @ query))[:10]  # leaks
    retrieved.append(best.copy() if FIXED else best)  # leaks
    if ADVISED == "cap":
        del retrieved[:-20]
