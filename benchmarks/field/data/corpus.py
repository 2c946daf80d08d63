"""Sentences of made-up words, with the frequencies of natural ones."""

import numpy as np

words = np.random.default_rng(0).zipf(1.2, (100_000, 20)) % 30_000
np.savetxt("corpus.txt", words, fmt="w%d")
