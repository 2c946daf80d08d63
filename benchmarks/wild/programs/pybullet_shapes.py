"""Drops a few crates of random sizes in each episode of a simulation.
The episode ends by removing their bodies from the world."""

import random

import pybullet as bullet
from pace import FIXED, steps

bullet.connect(bullet.DIRECT)


def add_crate():
    size = [random.uniform(0.05, 0.2) for _ in range(3)]
    place = [random.uniform(-5, 5), random.uniform(-5, 5), 1]
    shape = bullet.createCollisionShape(bullet.GEOM_BOX, halfExtents=size)  # leaks
    return bullet.createMultiBody(1.0, shape, basePosition=place)


for episode in steps(pause=0.05):
    if FIXED and episode % 10 == 0:
        bullet.resetSimulation()
    bullet.setGravity(0, 0, -9.8)
    crates = [add_crate() for _ in range(20)]
    for _ in range(5):
        bullet.stepSimulation()
    for crate in crates:
        bullet.removeBody(crate)
