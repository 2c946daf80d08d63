"""No leak: episodes get longer, and the one frame kept from each pins the freed ones beneath it."""

from loop import KIB, watched

for step in watched(256 * KIB):
    episode = [b"x" * (64 * KIB + frame % 2) for frame in range(1, 24 * (step + 1))]
    last_frame = episode[-1]
    del episode
