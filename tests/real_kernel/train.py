"""Each step keeps a frame, until the kernel ends it. `--fixed STEPS` keeps only the last few.

With `--callback` it starts a watch and counts its own steps. Without, it knows nothing of leakwatch,
and steps an env, which `leakwatch run` counts.
"""

import os
import sys
import time
from pathlib import Path

FRAME_BYTES = 512 * 1024
IS_FIXED = "--fixed" in sys.argv
STEPS, STEP_SECONDS = (int(sys.argv[-1]), 0.01) if IS_FIXED else (1000, 0.1)


def train(step):
    frames = []
    for number in range(STEPS):
        frames.append(b"x" * (FRAME_BYTES + number))  # takes the memory
        if IS_FIXED:
            del frames[:-8]
        step()
        time.sleep(STEP_SECONDS)
    # The guest is so slow that the first report can take longer than the end of a run waits for it.
    while not has_own_report():
        time.sleep(0.1)


def has_own_report():
    try:
        return f'"pid": {os.getpid()},' in Path("logs/report.json").read_text()
    except FileNotFoundError:
        return False


if "--callback" in sys.argv:
    from leakwatch import LeakWatch

    with LeakWatch() as watch:
        train(watch.step)
else:
    import gymnasium

    env = gymnasium.make("MountainCar-v0", max_episode_steps=STEPS)
    env.reset()
    train(lambda: env.step(1))
