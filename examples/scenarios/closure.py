"""A list that only a closure can reach."""

from loop import FIXED, KIB, watched


def make_recorder():
    frames = []

    def record():
        frames.append(b"x" * (8 * KIB + len(frames) % 2))  # leaks
        if FIXED:
            del frames[:-10]

    return record


record = make_recorder()
for _ in watched(8 * KIB):
    record()
