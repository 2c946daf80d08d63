"""A `jax.jit` function whose static argument changes at each step."""

import jax
import jax.numpy as jnp
from loop import FIXED, KIB, watched

update = jax.jit(lambda weights, rate: jnp.tanh(weights) * rate, static_argnums=() if FIXED else 1)
weights = jnp.ones(4)
for step in watched(256 * KIB):
    update(weights, 1 / (step + 1))  # leaks
