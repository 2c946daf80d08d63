"""Turns a detector's boxes into plain lists and dicts, for a log that is written elsewhere."""

import random

import msgspec
from pace import steps


class Box(msgspec.Struct, array_like=True):
    left: float
    top: float
    right: float
    bottom: float
    score: float


class Detections(msgspec.Struct):
    frame: int
    boxes: list[Box]


logged = 0
for step in steps(pause=0.02):
    boxes = [Box(*[random.random() for _ in range(5)]) for _ in range(100)]  # leaks
    record = msgspec.to_builtins(Detections(step, boxes))  # leaks
    logged += len(record["boxes"])
