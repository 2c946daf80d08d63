"""A MuJoCo state is saved at each reset."""

import mujoco
from loop import FIXED, KIB, watched

model = mujoco.MjModel.from_xml_string(
    '<mujoco><size memory="64K"/><worldbody><body><freejoint/><geom size="1"/></body></worldbody></mujoco>'
)
saved = []
for _ in watched(256 * KIB):
    data = mujoco.MjData(model)  # leaks
    mujoco.mj_step(model, data)
    saved.append(data)
    if FIXED:
        del saved[:-5]
