"""Trains PPO on an env with a leak. The callback is all that is added."""

import time

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import ConvertCallback

from leakwatch.sb3 import LeakWatchCallback


class DebugCartPole(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.debug, self.t = {"trace": {}}, 0

    def step(self, action):
        observation, *rest = super().step(action)
        self.t += 1
        self.debug["trace"][self.t] = np.tile(observation, 256)
        return observation, *rest


model = PPO("MlpPolicy", DebugCartPole(), n_steps=512)
ends = time.monotonic() + 30
half_a_minute = ConvertCallback(lambda *_: time.monotonic() < ends)
model.learn(10_000_000, callback=[LeakWatchCallback(), half_a_minute])
