"""Stable-Baselines3's PPO on the GPU. Nothing is wrong."""

from device import goes_on, gpu
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import ConvertCallback

from leakwatch.sb3 import LeakWatchCallback

model = PPO(
    "MlpPolicy",
    "Pendulum-v1",
    n_steps=64,
    n_epochs=2,
    policy_kwargs={"net_arch": [512, 512], "ortho_init": False},  # it needs real values
    device=gpu(),
    seed=0,
)
timer = ConvertCallback(lambda *_: goes_on(pause=0.03))
model.learn(10_000_000, callback=[LeakWatchCallback(), timer])
