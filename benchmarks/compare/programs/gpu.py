"""A plain loop on a GPU with `LeakWatch`, whose batches vary in length."""

import random

import torch
from torch import nn

from leakwatch import LeakWatch

model = nn.Sequential(nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
lengths = list(range(16, 256, 4))
random.shuffle(lengths)
# change: on the GPU before the watch
with LeakWatch() as watch:
    # change: stays on the GPU
    for length in lengths:
        batch = torch.ones(8, length, 512, device="cuda")
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # change: brief on the GPU
        watch.step()
