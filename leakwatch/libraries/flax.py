from leakwatch.libraries.jax import UNTRACED_CHECK
from leakwatch.libraries.library import Library, StateMethod

# An `nnx.Optimizer` has one variable of exactly this class: its count of steps. Linen's `TrainState`
# needs no entry, since it holds optax's own state.
_COUNT = ("flax.nnx.training.optimizer", "OptState")

LIBRARY = Library(
    "flax",
    model_types=("flax.nnx.module.Module",),
    state_methods=(
        # `update` without a jit, and `nnx.jit` on a graph, write the new count into the variable.
        StateMethod(*_COUNT, "__setattr__", ignored_callers=("update_from_state",)),
        # `jax.jit`, and `nnx.jit` on a tree, return a new variable.
        StateMethod(*_COUNT, "_new", ignored_callers=("from_metadata",)),
    ),
    untraced_check=UNTRACED_CHECK,
)
