"""A job that does not leak, and has no watch. See what takes its memory:

python examples/level_run.py &
leakwatch attach $! --seconds 10
"""

import time

import numpy as np


class Dataset:
    def __init__(self):
        self.images = np.ones((60_000, 1_000))
        self.paths = [f"train/image-{number:07}.jpg" for number in range(2_000_000)]


dataset = Dataset()
replay = np.zeros((500_000, 200), np.float32)
for step in range(6_000):
    replay[step % 1_000 * 100 :][:100] = dataset.images[:100, :200]
    time.sleep(0.01)
