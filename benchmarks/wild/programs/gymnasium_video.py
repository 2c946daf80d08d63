"""Records a video of every episode of CartPole.

Each video's clip is in a reference cycle with all its frames, until a full collection comes.
"""

import gc
import tempfile

import gymnasium
from pace import ADVISED, steps

with tempfile.TemporaryDirectory() as videos:
    cart = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    env = gymnasium.wrappers.RecordVideo(cart, f"{videos}/cart", episode_trigger=lambda _: True)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in steps(pause=0.1):
        *_, has_fallen, is_cut_short, _ = env.step(env.action_space.sample())  # leaks
        if has_fallen or is_cut_short:
            env.reset()  # leaks
            if ADVISED == "collect":
                gc.collect()
    env.close()
