"""Plays very short episodes of Waterworld with random actions.

Each reset adds its collision handlers to a list that nothing clears.
"""

from pace import ADVISED, steps
from pettingzoo.sisl import waterworld_v4

env = waterworld_v4.parallel_env(max_cycles=2)
for episode in steps(pause=0.1):
    if ADVISED == "empty" and episode % 10 == 9:
        env.unwrapped.env.handlers.clear()
    if ADVISED == "remake" and episode % 10 == 9:
        env = waterworld_v4.parallel_env(max_cycles=2)
    env.reset(seed=episode)  # leaks
    while env.agents:
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
env.close()
