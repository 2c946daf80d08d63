"""No leak: an index of files is built before the first step, and is then only read."""

from loop import KIB, options, sleep, watched


def describe(number):
    if number % 100 == 0:
        sleep(0.005)  # as if a folder were being listed
    return f"/data/images/shard{number % 977:04}/{number:012}.jpg"


(seconds,) = map(int, options.variant)
paths = [describe(number) for number in range(seconds * 20_000)]
for step in watched(16 * KIB):
    path = paths[step]
