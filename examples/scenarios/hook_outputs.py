"""A forward hook that keeps its layer's every output."""

import torch
from loop import FIXED, KIB, watched


def record(layer):
    activations = []

    def hook(module, inputs, output):
        activations.append(output.detach())  # stores
        if FIXED:
            del activations[:-5]

    layer.register_forward_hook(hook)


policy = torch.nn.Sequential(torch.nn.Linear(4, 16 * KIB), torch.nn.ReLU())
record(policy[1])
for _ in watched(64 * KIB):
    policy(torch.ones(4))  # leaks
