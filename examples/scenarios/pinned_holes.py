"""One tiny tensor is kept from each step. It lands among the step's freed ones, whose room it pins."""

import torch
from loop import FIXED, KIB, watched

layers = [torch.nn.Linear(48, 640), torch.nn.Tanh(), torch.nn.Linear(640, 6)]
critic, values = torch.nn.Sequential(*layers), []
for _ in watched(48 * KIB):
    critic.zero_grad()
    outputs = critic(torch.rand(200, 48))
    outputs.abs().mean().backward()
    value = outputs.detach().sigmoid().amax(1).mean()
    values.append(value.item() if FIXED else value)  # leaks
