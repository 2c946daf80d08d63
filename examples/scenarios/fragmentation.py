"""No leak: the first episodes get longer, and the one frame kept from each pins the freed ones beneath it."""

from loop import KIB, watched

for step in watched(256 * KIB):
    episode = [b"x" * (64 * KIB + frame % 2) for frame in range(1, 96 * min(step + 1, 20))]
    last_frame = episode[-1]
    del episode
