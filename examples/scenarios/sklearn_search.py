"""Every fitted scikit-learn tree is kept in the results."""

import numpy as np
from loop import FIXED, KIB, watched
from sklearn.tree import DecisionTreeRegressor

x, trials = np.random.default_rng(0).random((500, 2)), []
for _ in watched(72 * KIB):
    model = DecisionTreeRegressor().fit(x[:, :1], x[:, 1])  # leaks
    trials.append({"depth": model.get_depth(), "model": model})
    if FIXED:
        del trials[:-5]
