"""Replaces a scene's terrain with a new random one for each episode."""

import random

import mujoco
from pace import ADVISED, steps

scene = mujoco.MjSpec()
for episode in steps(pause=0.1):
    if ADVISED == "remake" and episode % 10 == 9:
        scene = mujoco.MjSpec()
    is_reused = ADVISED == "once" and episode > 0
    if not is_reused:
        terrain = scene.worldbody.add_body()  # leaks
    for index in range(20):
        place = [random.uniform(-5, 5), random.uniform(-5, 5), 0]
        if is_reused:
            terrain.geoms[index].pos = place
        else:
            terrain.add_geom(size=[0.1, 0, 0], pos=place)  # leaks
    model = scene.compile()
    mujoco.mj_step(model, mujoco.MjData(model))
    if ADVISED != "once":
        scene.delete(terrain)  # leaks
