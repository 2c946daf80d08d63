"""An env that is defined in the main script, and so reaches its workers by value."""

import gymnasium as gym
import numpy as np
from loop import FIXED, KIB, options, watched


class Recorder(gym.Wrapper):
    def __init__(self, keeps):
        super().__init__(gym.make("CartPole-v1"))
        self.keeps, self.frames = keeps, []

    def step(self, action):
        self.frames.append(np.ones(KIB))  # leaks
        if not self.keeps:
            self.frames.clear()
        return self.env.step(action)


if __name__ == "__main__":
    makers = [lambda: Recorder(False), lambda: Recorder(not FIXED)]
    envs = gym.vector.AsyncVectorEnv(makers, context=options.variant[0])
    envs.reset()
    for _ in watched(8 * KIB):
        envs.step(envs.action_space.sample())
    envs.close()
