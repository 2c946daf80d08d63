"""Validates search trees, with an adapter that is made for each batch.

The validator of a model that refers to itself is a cycle of Rust's counted pointers, never freed.
"""

from pace import ADVISED, steps
from pydantic import BaseModel, TypeAdapter


class Move(BaseModel):
    action: int
    prior: float


class Node(BaseModel):
    move: Move
    replies: list["Node"]


ADAPTER = TypeAdapter(list[Node]) if ADVISED == "once" else None


def parse(trees):
    adapter = ADAPTER or TypeAdapter(list[Node])  # leaks
    return adapter.validate_python(trees)


for step in steps(pause=0.005):
    leaf = {"move": {"action": step % 9, "prior": 0.5}, "replies": []}
    parse([{**leaf, "replies": [leaf]}])
