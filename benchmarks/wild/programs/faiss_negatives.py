"""Mines hard negatives: the nearest neighbours of a query among the items of other classes."""

import faiss
import numpy as np
from pace import steps

ITEMS, WIDTH = 2400, 16

rng = np.random.default_rng(0)
classes = rng.integers(2, size=ITEMS)
index = faiss.IndexFlatL2(WIDTH)
index.add(rng.random((ITEMS, WIDTH), dtype=np.float32))

for step in steps(pause=0.05):
    queries = rng.random((4, WIDTH), dtype=np.float32)
    others = faiss.IDSelectorBatch(np.flatnonzero(classes != step % 2))  # leaks
    options = faiss.SearchParameters(sel=others)  # leaks
    distances, negatives = index.search(queries, 5, params=options)
