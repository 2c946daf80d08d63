"""Trains DQN on CartPole with tianshou."""

import gymnasium as gym
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils import TensorboardLogger
from tianshou.utils.net.common import Net
from torch.utils.tensorboard import SummaryWriter


def environments(count):
    return DummyVectorEnv([lambda: gym.make("CartPole-v1")] * count)


policy = DiscreteQLearningPolicy(
    model=Net(state_shape=4, action_shape=2, hidden_sizes=[128, 128]),
    action_space=gym.spaces.Discrete(2),
    eps_training=0.1,
)
algorithm = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), target_update_freq=320)
buffer = VectorReplayBuffer(20_000, 8)
algorithm.run_training(
    OffPolicyTrainerParams(
        training_collector=Collector(algorithm, environments(8), buffer, exploration_noise=True),
        test_collector=Collector(algorithm, environments(4)),
        max_epochs=10**6,
        epoch_num_steps=10_000,
        collection_step_num_env_steps=16,
        update_step_num_gradient_steps_per_sample=0.125,
        test_step_num_episodes=8,
        batch_size=64,
        save_best_fn=lambda best: torch.save(best.state_dict(), "best.pt"),
        logger=TensorboardLogger(SummaryWriter("logs")),
    )
)
