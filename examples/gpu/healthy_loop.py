"""A plain loop whose memory rises or swings, with nothing wrong. Variants can be combined.

`loading` spends most of the run on loading weights, `lengths` varies each batch's length, `pinned`
stages batches in pinned memory, `accumulation` adds up gradients, and `mixed` computes in bfloat16.
"""

import itertools
import random

import torch
from device import SECONDS, VARIANTS, goes_on, gpu
from torch import nn

from leakwatch import LeakWatch

WIDTH = 512
BATCHES_PER_UPDATE = 16 if "accumulation" in VARIANTS else 1


def load_backbone(layers=200):
    """Frozen layers, read from a slow disk."""
    backbone = nn.Sequential()
    for _ in range(layers):
        backbone.append(nn.Linear(WIDTH, WIDTH, device=device).requires_grad_(False))
        if not goes_on(pause=0.8 * SECONDS / layers):
            break
    return backbone


def next_batch():
    length = min(int(random.lognormvariate(4, 0.8)) + 1, 1024) if "lengths" in VARIANTS else 64
    batch = torch.ones(8, length, WIDTH, pin_memory="pinned" in VARIANTS)
    return batch.to(device, non_blocking=True)


random.seed(0)
device = gpu()
head = nn.Sequential(nn.Linear(WIDTH, 4096), nn.GELU(), nn.Linear(4096, WIDTH)).to(device)
optimizer = torch.optim.AdamW(head.parameters())
with LeakWatch() as watch:
    backbone = load_backbone() if "loading" in VARIANTS else nn.Identity()
    batch_numbers = itertools.count(1)
    while goes_on():
        batch = next_batch()
        with torch.autocast("cuda", torch.bfloat16, enabled="mixed" in VARIANTS):
            loss = nn.functional.mse_loss(head(backbone(batch)), batch)
        (loss / BATCHES_PER_UPDATE).backward()
        if next(batch_numbers) % BATCHES_PER_UPDATE == 0:
            optimizer.step()
            optimizer.zero_grad()
        watch.step()
