"""A forward hook that is added at each reset."""

import torch
from loop import FIXED, KIB, watched

policy = torch.nn.Linear(4, 2)


def reset():
    mask = torch.ones(16 * KIB)  # leaks
    return policy.register_forward_hook(lambda module, inputs, output: output * mask[0])


for _ in watched(64 * KIB):
    hook = reset()
    if FIXED:
        hook.remove()
