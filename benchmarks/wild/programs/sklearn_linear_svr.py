"""Tracks how much a representation knows, with a linear probe.
Each step fits a new support vector regressor to fresh features and scores it."""

import warnings

import numpy as np
from pace import steps
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVR

warnings.simplefilter("ignore", ConvergenceWarning)
rng = np.random.default_rng(0)
weights = rng.normal(size=8)

best = -np.inf
for step in steps(pause=0.05):
    features = rng.normal(size=(4000, 8))
    targets = features @ weights + rng.normal(scale=0.1, size=len(features))
    probe = LinearSVR(max_iter=5, random_state=step)
    probe.fit(features, targets)  # leaks
    best = max(best, probe.score(features, targets))
