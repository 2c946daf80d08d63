"""A search keeps each trial's booster, with all its native memory, where it needs only the settings."""

import lightgbm
import numpy as np
from loop import FIXED, MIB, watched

features = np.random.default_rng(0).normal(size=(2000, 12))
labels, trials = features[:, 0] * features[:, 1] > 0, []
for number in watched(2 * MIB):
    settings = {"num_leaves": 48 + number % 4, "verbose": -1, "num_threads": 1}
    examples = lightgbm.Dataset(features, labels)
    booster = lightgbm.train(settings, examples, 3, keep_training_booster=True)  # leaks
    trials.append({"settings": settings, "model": booster})  # stores
    if FIXED:
        del trials[:-1]
