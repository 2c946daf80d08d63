"""Looks up a run's settings, again and again, in a message that lives as long as the run.

Each look at a map's entry takes memory from the message's arena, which is freed only as a whole.
"""

from google.protobuf.struct_pb2 import Struct
from pace import ADVISED, steps

NAMES = [f"encoder/block_{number}/attention/output_projection/dropout" for number in range(50)]

settings = Struct()
settings.update(dict.fromkeys(NAMES, 0.1))
total = 0.0
for step in steps(pause=0.01):
    if ADVISED == "remake" and step % 50 == 49:
        settings = Struct()
        settings.update(dict.fromkeys(NAMES, 0.1))
    for name in NAMES * 4:
        total += settings.fields[name].number_value  # leaks
