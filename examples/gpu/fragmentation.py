"""Most of the device is free, but small tensors lie scattered over it, and a batch finds no room.

The allocator keeps the raw data's block for reuse. Shards and their centroids are then cut from it
by turns, and the centroids outlive the shards. `--fixed` keeps them on the host.
"""

import torch
from device import FIXED, gpu, paced
from torch import nn

from leakwatch import LeakWatch

WIDTH = 1024


def measure_scale():
    raw = torch.randn(450_000, WIDTH, device=device)
    return raw.max().item()


class Index:
    def __init__(self):
        self.centroids = []

    def build(self, count):
        shards = []
        for _ in range(count):
            shards.append(torch.randn(50, 1024, WIDTH, device=device))
            centroid = shards[-1].mean(dim=0)  # takes the memory
            self.centroids.append(centroid.cpu() if FIXED else centroid)


device, index = gpu(), Index()
model = nn.Linear(WIDTH, 1).to(device)
optimizer = torch.optim.Adam(model.parameters())
with LeakWatch() as watch:
    print("the scale is", measure_scale())
    index.build(count=8)
    inputs = torch.randn(131_072, WIDTH, device=device)
    for _ in paced(range(5)):
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.step()
