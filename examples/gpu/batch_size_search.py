"""A search for the batch size catches its errors, and training goes on. Nothing is wrong."""

import torch
from device import goes_on, gpu
from torch import nn

from leakwatch import LeakWatch


def train_step(batch_size):
    optimizer.zero_grad()
    model(torch.randn(batch_size, 16, device=device)).square().mean().backward()
    optimizer.step()


def find_batch_size(batch_size=2**20):
    while True:
        try:
            train_step(batch_size)
            return batch_size
        except torch.cuda.OutOfMemoryError:
            print("a batch of", batch_size, "does not fit")
        batch_size //= 2
        torch.cuda.empty_cache()


device = gpu()
model = nn.Sequential(nn.Linear(16, 4096), nn.ReLU(), nn.Linear(4096, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters())
with LeakWatch() as watch:
    batch_size = find_batch_size()
    while goes_on():
        train_step(batch_size)
        watch.step()
