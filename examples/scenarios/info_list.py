"""A list of small Python objects, in a local variable."""

from loop import FIXED, watched


def train():
    infos = []
    for step in watched(10_000):
        for env in range(40):
            infos.append({"env": env, "reward": step * 0.5, "time": step + env + 1000})  # leaks
        if FIXED:
            infos.clear()


train()
