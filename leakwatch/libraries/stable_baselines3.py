from leakwatch.libraries.library import Library, StepMethod

_COMMON = "stable_baselines3.common"

LIBRARY = Library(
    "stable_baselines3",
    step_methods=(
        StepMethod(f"{_COMMON}.base_class", "BaseAlgorithm", "_update_info_buffer", "n_envs"),
        StepMethod(
            f"{_COMMON}.base_class", "BaseAlgorithm", "_update_learning_rate", ends_cycle=True
        ),
    ),
    rollout_types=(f"{_COMMON}.buffers.RolloutBuffer",),
)
