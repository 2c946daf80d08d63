from leakwatch.libraries.jax import UNTRACED_CHECK
from leakwatch.libraries.library import Library, StateMethod

# The states are named tuples, which a jitted function builds anew each time that it returns them.
# Those that an optimizer has once come first. Nearly any has an `EmptyState`, and plain SGD has two.
_STATES = (
    "ScaleByAdamState", "ScaleByAmsgradState", "ScaleByBeliefState", "ScaleByLionState",
    "ScaleByAdanState", "ScaleByNovogradState", "ScaleByAdaDeltaState", "ScaleByRmsState",
    "ScaleByRStdDevState", "ScaleByRssState", "ScaleByLBFGSState", "FactoredState", "TraceState",
    "ScaleByScheduleState", "EmptyState",
)  # fmt: skip
# An optimizer's `init`, JAX's preparation of a trace, and copies such as a checkpoint's.
_NO_STEPS = ("init_fn", "init_empty_state", "unflatten", "tree_map", "tree_map_with_path")

LIBRARY = Library(
    "optax",
    state_methods=tuple(
        StateMethod("optax", state, "__new__", _NO_STEPS, rank)
        for rank, state in enumerate(_STATES)
    ),
    untraced_check=UNTRACED_CHECK,
)
