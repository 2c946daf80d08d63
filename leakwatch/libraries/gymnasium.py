from leakwatch.libraries.library import Library, StepMethod

LIBRARY = Library(
    "gymnasium",
    step_methods=(
        StepMethod("gymnasium.vector", "AsyncVectorEnv", "step_wait", "num_envs"),
        # What `make_vec` gives in gymnasium 0.29.
        StepMethod("gymnasium.experimental.vector", "AsyncVectorEnv", "step_wait", "num_envs"),
        # `gymnasium.make` puts this wrapper around each env, once.
        StepMethod("gymnasium.wrappers", "OrderEnforcing", "step"),
        # The same two in gym, gymnasium's predecessor.
        StepMethod("gym.vector", "AsyncVectorEnv", "step_wait", "num_envs"),
        StepMethod("gym.wrappers.order_enforcing", "OrderEnforcing", "step"),
        # In gym 0.21, an env with a time limit gets only this wrapper.
        StepMethod("gym.wrappers.time_limit", "TimeLimit", "step"),
    ),
)
