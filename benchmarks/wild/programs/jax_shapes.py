"""Trains a linear model with a jitted step, on batches whose number of rows varies.
JAX compiles the step again for every shape that it has not met."""

import jax
import jax.numpy as jnp
import numpy as np
from pace import FIXED, steps

MOST_ROWS = 4000

rng = np.random.default_rng(0)


@jax.jit
def update(weights, rows, targets):
    gradient = jax.grad(lambda w: jnp.sum((rows @ w - targets) ** 2))(weights)
    return weights - 1e-5 * gradient


weights = jnp.zeros(8)
for _step in steps(pause=0.6):
    rows = rng.normal(size=(rng.integers(100, MOST_ROWS), 8)).astype(np.float32)
    if FIXED:
        rows = np.pad(rows, ((0, MOST_ROWS - len(rows)), (0, 0)))
    weights = update(weights, rows, rows.sum(axis=1))  # leaks
