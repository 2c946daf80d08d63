"""A short training run to try `leakwatch compare` on. With `--copy` it keeps a second copy of its data."""

import sys

import torch
from torch import nn

features = torch.rand(100_000, 128)
scaled = features.clone() if "--copy" in sys.argv else features
scaled /= scaled.std()

model = nn.Sequential(nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 128))
optimizer = torch.optim.Adam(model.parameters())
for batch in scaled.split(200):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
