"""Each step's detached logits are kept on the device. `fast` fills it in about five steps."""

import torch
from device import FIXED, VARIANTS, goes_on, gpu
from torch import nn

from leakwatch import LeakWatch

BATCH = 65_536 if "fast" in VARIANTS else 64


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 16), nn.Linear(16, 1024)

    def forward(self, inputs):
        hidden = torch.relu(self.body(inputs))
        return self.head(hidden)  # leaks


class Accuracy:
    def __init__(self):
        self.predictions = []

    def update(self, logits):
        self.predictions.append(logits.detach())
        if FIXED:
            self.predictions.clear()


def train_step(model, optimizer, accuracy, inputs, labels):
    logits = model(inputs)
    nn.functional.cross_entropy(logits, labels).backward()
    optimizer.step()
    optimizer.zero_grad()
    accuracy.update(logits)


device = gpu()
model, accuracy = Classifier().to(device), Accuracy()
optimizer = torch.optim.Adam(model.parameters())
inputs, labels = torch.randn(BATCH, 16).to(device), torch.randint(1024, (BATCH,)).to(device)
with LeakWatch() as watch:
    while goes_on():
        train_step(model, optimizer, accuracy, inputs, labels)
        watch.step()
