"""`total += loss` keeps every step's autograd graph."""

import torch
from loop import FIXED, KIB, watched

model = torch.nn.Linear(256, 1)
total = 0
for _ in watched(32 * KIB):
    batch = torch.ones(32, 256)  # leaks
    loss = model(batch).sum()
    total += loss.item() if FIXED else loss
