"""Holds an array and a list of strings, and then leaks: `python leaking_target.py numpy|python`.

With `python` its loop never lets go of the GIL by itself. It ends when its input does.
"""

import os
import sys
import threading
import time

import numpy as np

LEAK_EVERY_SECONDS = 0.05

frames = np.ones((200, 2**20), "uint8")  # the array
captions = [str(number) * 20 for number in range(500_000)]  # the strings
episodes = []


def work(kind):
    until = time.monotonic() + LEAK_EVERY_SECONDS
    while time.monotonic() < until:
        if kind == "numpy":
            np.sort(np.random.rand(50_000))
        else:
            sum(number * number for number in range(1000))


threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
print("ready", flush=True)
while True:
    work(sys.argv[1])
    episodes.append(np.ones(100_000, "uint8"))  # the leak
