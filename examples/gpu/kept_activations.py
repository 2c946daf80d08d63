"""A forward hook keeps a layer's activations. `fast` fills the device in about five steps."""

import torch
from device import FIXED, VARIANTS, goes_on, gpu
from torch import nn

from leakwatch import LeakWatch

BATCH = 65_536 if "fast" in VARIANTS else 64


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 1024), nn.ReLU())
        self.decoder = nn.Linear(1024, 16)

    def forward(self, inputs):
        code = self.encoder(inputs)  # leaks
        return self.decoder(code)


class Probe:
    def __init__(self, layer):
        self.recorded = []
        layer.register_forward_hook(self.record)

    def record(self, layer, inputs, output):
        if FIXED:
            self.recorded.clear()
        self.recorded.append(output.detach())


device = gpu()
model, inputs = Autoencoder().to(device), torch.randn(BATCH, 16).to(device)
optimizer, probe = torch.optim.Adam(model.parameters()), Probe(model.encoder)
with LeakWatch() as watch:
    while goes_on():
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.step()
