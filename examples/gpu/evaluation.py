"""Training fits. Then an evaluation leaves gradients on, and its total keeps each batch's graph."""

import torch
from device import FIXED, gpu, paced
from torch import nn

from leakwatch import LeakWatch


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 4096), nn.Linear(4096, 10)

    def forward(self, inputs):
        hidden = torch.relu(self.body(inputs))  # takes the memory
        return self.head(hidden)


def batches(count):
    for _ in range(count):
        yield torch.randn(4096, 16).to(device), torch.randint(10, (4096,)).to(device)


def evaluate(model, count=50):
    model.eval()
    total_loss = 0
    for inputs, labels in batches(count):
        total_loss += nn.functional.cross_entropy(model(inputs), labels)
    return total_loss.item() / count


if FIXED:
    evaluate = torch.no_grad()(evaluate)

device = gpu()
model = Classifier().to(device)
optimizer = torch.optim.Adam(model.parameters())
with LeakWatch() as watch:
    for inputs, labels in paced(batches(20)):
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.step()
    print("validation loss", evaluate(model))
