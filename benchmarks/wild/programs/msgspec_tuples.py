"""Decodes transitions that an actor has sent as MessagePack.

The decoder loses a reference to each tuple of more than 16 items.
"""

import random

import msgspec
from pace import steps


class Transition(msgspec.Struct):
    observation: tuple[float, ...]
    reward: float


decoder = msgspec.msgpack.Decoder(Transition)
total_reward = 0.0
for _ in steps(pause=0.01):
    sent = Transition(tuple(random.random() for _ in range(256)), reward=1.0)
    message = msgspec.msgpack.encode(sent)
    received = decoder.decode(message)  # leaks
    total_reward += received.reward
