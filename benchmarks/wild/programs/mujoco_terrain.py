"""Replaces a scene's terrain with a new random one for each episode."""

import random

import mujoco
from pace import steps

scene = mujoco.MjSpec()
for _episode in steps(pause=0.1):
    terrain = scene.worldbody.add_body()  # leaks
    for _ in range(20):
        place = [random.uniform(-5, 5), random.uniform(-5, 5), 0]
        terrain.add_geom(size=[0.1, 0, 0], pos=place)  # leaks
    model = scene.compile()
    mujoco.mj_step(model, mujoco.MjData(model))
    scene.delete(terrain)  # leaks
