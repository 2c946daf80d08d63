"""A queue whose consumer is slower than its producer."""

import queue
import threading

import numpy as np
from loop import FIXED, KIB, sleep, watched

batches = queue.Queue(maxsize=8 if FIXED else 0)


def learn():
    while True:
        batches.get()
        sleep(0.2)


threading.Thread(target=learn, daemon=True).start()
for _ in watched(7.5 * KIB):
    batches.put(np.ones(KIB))  # leaks
