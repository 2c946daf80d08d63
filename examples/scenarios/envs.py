"""Environments for the RL scenarios."""

import time

import gymnasium as gym
import numpy as np

from leakwatch.support.clock import real_seconds

KIB = 1024


class Leaky(gym.Wrapper):
    """CartPole, which loses 4 KiB at each step in one of several ways."""

    def __init__(self, how=None, fixed=False, step_seconds=0.0):
        super().__init__(gym.make("CartPole-v1"))
        self.how, self.fixed, self.step_seconds, self.steps = how, fixed, step_seconds, 0
        self.history = []
        self.ring = [np.ones(5 * KIB) for _ in range(10_000)] if how == "ring" else []
        if how in ("ctypes", "extension"):
            import simulator  # noqa: F401

    def step(self, action):
        self.steps += 1
        if self.step_seconds:
            time.sleep(real_seconds(self.step_seconds))
        if self.how == "objects":
            self.history += [{"step": self.steps + n + 999} for n in range(18)]  # leaks: objects
        elif self.how in ("numpy", "ring"):
            self.history.append(np.ones(KIB // 2))  # leaks: numpy, ring
        elif self.how == "torch":
            import torch

            self.history.append(torch.ones(900))  # leaks: torch
        elif self.how == "stairs" and self.steps % 2000 == 0:
            self.history.append(np.ones(1000 * KIB))  # leaks: stairs
        elif self.how == "ctypes":
            from simulator import library

            library.integrate(4 * KIB, self.fixed)  # leaks: ctypes
        elif self.how == "extension":
            from simulator import module

            module.step(4 * KIB, self.fixed)  # leaks: extension
        if self.ring:
            self.ring[self.steps % len(self.ring)] = np.ones(5 * KIB)
        if self.fixed:
            self.history.clear()
        return super().step(action)


class Pixels(gym.Env):
    """Random images. With `leak_bytes`, it keeps that much at each step."""

    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)

    def __init__(self, continuous=False, leak_bytes=0, fixed=False):
        self.action_space = gym.spaces.Box(-1, 1, (2,)) if continuous else gym.spaces.Discrete(3)
        self.leak_bytes, self.fixed, self.thumbnails = leak_bytes, fixed, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        if self.leak_bytes:
            self.thumbnails.append(np.ones(self.leak_bytes, np.uint8))  # leaks: pixels
        if self.fixed:
            self.thumbnails.clear()
        return self.observe(), 1.0, False, self.steps == 200, {}

    def observe(self):
        return self.np_random.integers(0, 255, (64, 64, 3), np.uint8)
