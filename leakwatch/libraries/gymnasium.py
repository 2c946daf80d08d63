from leakwatch.libraries.library import Counted, Library

LIBRARY = Library(
    "gymnasium",
    counted=(
        # `gymnasium.make` puts this wrapper around each env, once.
        Counted("gymnasium.wrappers", "OrderEnforcing", "step"),
        Counted("gymnasium.vector", "AsyncVectorEnv", "step_wait", "num_envs"),
    ),
)
