"""Scores a generator as it trains, by the Fréchet distance between its features and real ones.
The distance needs the square root of a product of two covariance matrices."""

import numpy as np
from pace import steps
from scipy import linalg

FEATURES = 96

rng = np.random.default_rng(0)
real = rng.normal(size=(400, FEATURES))
real_mean, real_cov = real.mean(axis=0), np.cov(real, rowvar=False)


def frechet_distance(features):
    cov = np.cov(features, rowvar=False)
    root = linalg.sqrtm(cov @ real_cov)  # leaks
    shift = features.mean(axis=0) - real_mean
    return shift @ shift + np.trace(cov + real_cov - 2 * root.real)


best = np.inf
for step in steps(pause=0.05):
    generated = rng.normal(loc=1 / (step + 1), size=real.shape)
    best = min(best, frechet_distance(generated))
