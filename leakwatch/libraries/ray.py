from leakwatch.libraries.library import Cap, ErrorText, Library
from leakwatch.model.readings import MIB

_BUFFERS = "ray.rllib.utils.replay_buffers"
# The modules of Ray's own actor classes that run the user's code. Its other actors are internal.
_HOSTS = (
    "ray.data._internal.execution.operators.actor_pool_map_operator",
    "ray.rllib.",
    "ray.serve._private.replica",
    "ray.train._internal.worker_group",
    "ray.train.v2._internal.execution.worker_group.",
    "ray.tune.trainable.",
    "ray.util.multiprocessing.",
    "ray.util.queue",
)


def runs_users_code(module: str) -> bool:
    """Whether an actor whose class comes from this module runs the user's code."""
    return not module.startswith("ray.") or module.startswith(_HOSTS)


LIBRARY = Library(
    "ray",
    caps=(
        Cap(f"{_BUFFERS}.episode_replay_buffer.EpisodeReplayBuffer", "_num_timesteps", "capacity"),
        Cap(
            f"{_BUFFERS}.multi_agent_replay_buffer.MultiAgentReplayBuffer", "_num_added", "capacity"
        ),
        Cap(f"{_BUFFERS}.replay_buffer.ReplayBuffer", "_num_timesteps_added", "capacity"),
    ),
    rollout_types=(
        "ray.rllib.env.single_agent_episode.SingleAgentEpisode",
        "ray.rllib.env.multi_agent_episode.MultiAgentEpisode",
        "ray.rllib.evaluation.episode_v2.EpisodeV2",
        "ray.rllib.evaluation.collectors.agent_collector.AgentCollector",
        "ray.rllib.policy.sample_batch.SampleBatch",
    ),
    store_mappings=("/plasma",),
    errors=(ErrorText(r"killed due to the node running low on memory"),),
    # Each of these services keeps a capped log of every task.
    daemons=(("gcs_server", 1024 * MIB), ("raylet", 1024 * MIB)),
)
