"""A student learns on one GPU from a teacher on another, where a cache grows without end.

`fast` fills the teacher's device in about five steps.
"""

import itertools

import torch
from device import FIXED, VARIANTS, goes_on, gpu
from torch import nn

from leakwatch import LeakWatch

BATCH = 81_920 if "fast" in VARIANTS else 64


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 1024), nn.Linear(1024, 8)
        self.feature_cache = {}

    @torch.no_grad()
    def forward(self, key, inputs):
        if key not in self.feature_cache:
            self.feature_cache[key] = self.body(inputs)  # leaks
        return self.head(self.feature_cache[key])


first, second = gpu(0), gpu(1)
student, teacher = nn.Linear(16, 8).to(first), Teacher().to(second)
optimizer, inputs = torch.optim.Adam(student.parameters()), torch.randn(BATCH, 16)
batch_numbers = itertools.repeat(0) if FIXED else itertools.count()
with LeakWatch() as watch:
    while goes_on():
        targets = teacher(next(batch_numbers), inputs.to(second)).to(first)
        nn.functional.mse_loss(student(inputs.to(first)), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.step()
