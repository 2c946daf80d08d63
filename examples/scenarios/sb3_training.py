"""Stable-Baselines3 in one process. The variant is an algorithm, a policy and perhaps a leak."""

import gymnasium as gym
import stable_baselines3 as sb3
from envs import KIB, Leaky, Pixels
from loop import FIXED, options, time_is_up
from stable_baselines3.common.callbacks import ConvertCallback

from leakwatch.sb3 import LeakWatchCallback

algorithm, policy, how = (*options.variant, None)[:3]
settings = {"buffer_size": 50_000} if algorithm in ("DQN", "SAC") else {}
if policy == "CnnPolicy":
    env = Pixels(continuous=algorithm == "SAC", leak_bytes=8 * KIB if how else 0, fixed=FIXED)
    settings |= {"learning_starts": 1000, "train_freq": 32} if how else {}
else:
    env = gym.make("Pendulum-v1") if algorithm == "SAC" else Leaky(how, FIXED)

model = getattr(sb3, algorithm)(policy, env, seed=options.seed, **settings)
timer = ConvertCallback(lambda *_: not time_is_up())
model.learn(10_000_000, callback=[LeakWatchCallback(), timer])
