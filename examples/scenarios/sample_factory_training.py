"""Sample Factory, on an env whose numba code leaks. It has no callback: use `leakwatch run`."""

import tempfile

import gymnasium as gym
import numba
import numpy as np
from loop import FIXED
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import run_rl


@numba.njit
def solve(contacts, raises):
    if raises and contacts[0] > 0:
        raise ValueError("no solution")
    return contacts.sum()


@numba.njit
def collide(size, raises):
    contacts = np.ones(size)  # numba does not free it when an exception passes through here
    return solve(contacts, raises) + contacts[0]


class Swarm(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (8,), np.float32), gym.spaces.Discrete(2)

    def reset(self, **_):
        self.steps = 0
        return np.zeros(8, np.float32), {}

    def step(self, action):
        self.steps += 1
        try:
            reward = collide(1024, not FIXED)  # leaks
        except ValueError:
            reward = 0.0
        return np.zeros(8, np.float32), reward, self.steps == 50, False, {}


def make_env(name, settings, env_settings, render_mode=None):
    if env_settings and env_settings.worker_index == env_settings.vector_index == 0:
        print("the loop begins", flush=True)
    return Swarm()


if __name__ == "__main__":
    register_env("swarm", make_env)
    arguments = [
        *["--env=swarm", "--device=cpu", "--num_workers=2", "--num_envs_per_worker=8"],
        *["--use_rnn=False", "--encoder_mlp_layers=32", f"--train_dir={tempfile.mkdtemp()}"],
    ]
    run_rl(parse_full_cfg(parse_sf_args(arguments)[0], arguments))
