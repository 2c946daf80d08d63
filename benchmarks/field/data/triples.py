"""A random knowledge graph."""

import numpy as np

random = np.random.default_rng(0)
for split, count in (("train", 30_000), ("test", 1000)):
    triples = random.integers(0, (3000, 20, 3000), (count, 3))
    np.savetxt(f"{split}.tsv", triples, fmt="e%d\tr%d\te%d")
