"""A JAX loop that keeps its parameters from every step. JAX allocates them on its own threads."""

import jax
import numpy as np
from loop import FIXED, KIB, watched


@jax.jit
def update(weights, batch):
    return weights - 0.01 * jax.grad(lambda each: ((batch @ each) ** 2).mean())(weights)


weights, history = np.ones((64, 64)), []
for _ in watched(16 * KIB):
    history.append(weights := update(weights, np.random.random((256, 64))))  # leaks
    if FIXED:
        history.clear()
