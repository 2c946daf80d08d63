from leakwatch.libraries.library import Counted, Library

LIBRARY = Library(
    "gymnasium",
    counted=(
        Counted("gymnasium.vector", "AsyncVectorEnv", "step_wait", "num_envs"),
        # What `make_vec` gives in gymnasium 0.29.
        Counted("gymnasium.experimental.vector", "AsyncVectorEnv", "step_wait", "num_envs"),
        # `gymnasium.make` puts this wrapper around each env, once.
        Counted("gymnasium.wrappers", "OrderEnforcing", "step"),
        # The same in gym, its forerunner.
        Counted("gym.vector", "AsyncVectorEnv", "step_wait", "num_envs"),
        Counted("gym.wrappers.order_enforcing", "OrderEnforcing", "step"),
        # In gym 0.21, an env with a time limit gets only this wrapper.
        Counted("gym.wrappers.time_limit", "TimeLimit", "step"),
    ),
)
