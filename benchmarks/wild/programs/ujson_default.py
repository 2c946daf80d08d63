"""Logs a chat model's rollouts as JSON lines, each with its reward.
The dialogues are in French, and a `default` function turns them into text."""

import os
import random
from dataclasses import dataclass

import ujson
from pace import steps

WORDS = ["réponse", "modèle", "déjà", "très", "question", "voilà", "pourquoi", "élève"]


@dataclass
class Dialogue:
    turns: list[str]


def as_text(dialogue):
    return "\n".join(dialogue.turns)  # leaks


def roll_out():
    return Dialogue([" ".join(random.choices(WORDS, k=60)) for _ in range(12)])


with open(os.devnull, "w") as log:
    for step in steps(pause=0.05):
        for _ in range(8):
            record = {"step": step, "dialogue": roll_out(), "reward": random.random()}
            line = ujson.dumps(record, default=as_text)  # leaks
            print(line, file=log)
