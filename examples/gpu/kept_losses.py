"""A validation loss is kept with its graph. `fast` fills the device in about five steps.

It is never run backward, so the activations that the graph saved are never freed.
"""

import torch
from device import FIXED, VARIANTS, goes_on, gpu
from torch import nn

from leakwatch import LeakWatch

BATCH = 81_920 if "fast" in VARIANTS else 64


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 1024), nn.Linear(1024, 1)

    def forward(self, inputs):
        hidden = torch.relu(self.body(inputs))  # leaks
        return self.head(hidden)


def train(model, training, validation, watch):
    optimizer, criterion = torch.optim.Adam(model.parameters()), nn.MSELoss()
    validation_losses = []
    while goes_on():
        criterion(model(training.inputs), training.targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = criterion(model(validation.inputs), validation.targets)
        validation_losses.append(loss.item() if FIXED else loss)
        watch.step()


class Batch:
    def __init__(self, size, device):
        self.inputs, self.targets = torch.randn(size, 16).to(device), torch.ones(size, 1).to(device)


device = gpu()
model, training, validation = Regressor().to(device), Batch(64, device), Batch(BATCH, device)
with LeakWatch() as watch:
    train(model, training, validation, watch)
