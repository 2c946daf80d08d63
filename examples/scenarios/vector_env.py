"""gymnasium's `AsyncVectorEnv`, made before the watch, where one worker of four leaks."""

from functools import partial

from envs import KIB, Leaky
from gymnasium.vector import AsyncVectorEnv
from loop import FIXED, options, watched

if __name__ == "__main__":
    method, how = options.variant
    makers = [partial(Leaky, how if index == 1 else None, FIXED) for index in range(4)]
    envs = AsyncVectorEnv(makers, context=method)
    envs.reset()
    for _ in watched(4 * KIB):
        envs.step(envs.action_space.sample())
    envs.close()
