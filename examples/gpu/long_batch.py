"""Batches of a few hundred frames fit. Then comes one of 3,000, which `--fixed` truncates."""

import random

import torch
from device import FIXED, gpu, paced
from torch import nn

from leakwatch import LeakWatch

BATCH, WIDTH, LONGEST = 16, 64, 512


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, frames):
        queries, keys, values = self.project(frames).chunk(3, dim=-1)
        weights = torch.softmax(queries @ keys.transpose(1, 2), dim=-1)  # takes the memory
        return frames + weights @ values


random.seed(0)
lengths = [random.randint(100, 400) for _ in range(25)]
lengths[20] = 3000

device = gpu()
model = nn.Sequential(*[Attention() for _ in range(4)]).to(device)
optimizer = torch.optim.Adam(model.parameters())
with LeakWatch() as watch:
    for length in paced(lengths):
        frames = torch.randn(BATCH, min(length, LONGEST) if FIXED else length, WIDTH).to(device)
        nn.functional.mse_loss(model(frames), frames).backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.step()
