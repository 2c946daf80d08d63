"""RLlib. The variant is an algorithm, then any of: runner, learner (where the leak is), old-stack,
two-nodes, tune, every-role.
"""

import os

import gymnasium as gym
import numpy as np
import ray
from loop import FIXED, options, time_is_up
from ray.cluster_utils import Cluster
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.tune.registry import get_trainable_cls

from leakwatch.rllib import LeakWatchCallback

algorithm, *extras = options.variant
RUNNER_LEAKS, LEARNER_LEAKS = (where in extras and not FIXED for where in ("runner", "learner"))


class Duel(MultiAgentEnv):
    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = ["left", "right"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(0, 1, (4,), np.float32))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))
        self.observation_space = gym.spaces.Dict(self.observation_spaces)
        self.action_space = gym.spaces.Dict(self.action_spaces)
        self.is_leaky = RUNNER_LEAKS and config.worker_index == 2
        self.episode, self.last_seen = 0, {}

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        if not self.is_leaky:
            self.last_seen.clear()
        return self.observe(), {}

    def step(self, actions):
        self.steps += 1
        for agent in actions:
            view = np.ones(512)  # leaks: runner
            self.last_seen.setdefault((self.episode, agent), []).append(view)
        done = {"__all__": self.steps == 20}
        return self.observe(), dict.fromkeys(actions, 1.0), done, {"__all__": False}, {}

    def observe(self):
        return {agent: np.full(4, self.steps / 20, np.float32) for agent in self.agents}


class RecordingLearner(PPOTorchLearner):
    def compute_gradients(self, losses, **arguments):
        self.gradient_maps = getattr(self, "gradient_maps", []) if LEARNER_LEAKS else []
        self.gradient_maps.append(np.ones(64 * 1024))  # leaks: learner
        return super().compute_gradients(losses, **arguments)


config = get_trainable_cls(algorithm).get_default_config().callbacks(LeakWatchCallback)
config.env_runners(num_env_runners=2).debugging(seed=options.seed).reporting(
    min_time_s_per_iteration=1
)
if algorithm == "DQN":
    config.environment("CartPole-v1").env_runners(rollout_fragment_length=500)
    config.training(replay_buffer_config={"capacity": 200_000}, n_step=1)
else:
    config.environment(Duel).multi_agent(
        policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared"
    )
    config.training(train_batch_size=400, minibatch_size=200, num_epochs=2)
if "old-stack" in extras:
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
else:
    config.learners(num_learners=0)
if "learner" in extras:
    config.learners(num_learners=1).training(learner_class=RecordingLearner)
if "every-role" in extras:
    if hasattr(config, "num_aggregator_actors_per_learner"):  # not in Ray 2.40
        config.learners(num_aggregator_actors_per_learner=1)
    config.evaluation(evaluation_interval=2, evaluation_num_env_runners=1, evaluation_duration=2)

if "two-nodes" in extras:
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False}
    )
    ray.init(address=cluster.address)  # first, since an older Ray joins any node on this host
    cluster.add_node(num_cpus=2, resources={"simulator": 2})
    config.env_runners(custom_resources_per_env_runner={"simulator": 1})
else:
    ray.init(address="local", num_cpus=6, include_dashboard=False)

if "tune" in extras:
    folder = os.path.abspath("ray_results")
    ray.tune.run(algorithm, config=config, storage_path=folder, stop={"leakwatch/leaks": 1})
else:
    trainer = config.algo_class(config)
    while not time_is_up():
        trainer.train()
    trainer.stop()
