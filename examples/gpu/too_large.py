"""A script that never could fit, and knows nothing of leakwatch: start it with `leakwatch run`.

The variant says what is too large. `batch` fails in the first forward pass, `model` in the first
backward pass, `optimizer` in Adam's first step, and `weights` while the model is being made.
"""

import torch
from device import FIXED, VARIANTS, gpu, paced
from torch import nn

WIDTH = 2048  # a layer's weights take 16 MiB
FITTING = {"layers": 12, "batch": 16, "optimizer": torch.optim.Adam}
TOO_LARGE = {
    "batch": {"batch": 20_480},
    "model": {"layers": 84},
    "optimizer": {"layers": 40},
    "weights": {"layers": 160},
}


class Network(nn.Module):
    def __init__(self, layers, device):
        super().__init__()
        self.stem, self.layers = nn.Linear(16, WIDTH, device=device), nn.ModuleList()
        for _ in range(layers):
            self.layers.append(nn.Linear(WIDTH, WIDTH, device=device))  # takes the memory: weights

    def forward(self, inputs):
        hidden = self.stem(inputs)
        for layer in self.layers:
            hidden = torch.relu(layer(hidden))  # takes the memory: batch
        return hidden.mean(dim=1)


def prepare(variant):
    config, device = FITTING | TOO_LARGE[variant], gpu()
    if FIXED:
        config = config | {"optimizer": torch.optim.SGD} if variant == "optimizer" else FITTING
    model = Network(config["layers"], device)
    optimizer = config["optimizer"](model.parameters(), lr=1e-3)
    return model, optimizer, torch.randn(config["batch"], 16).to(device)


def train(model, optimizer, inputs, after_step=lambda: None):
    for _ in paced(range(5)):
        loss = model(inputs).square().mean()
        loss.backward()  # takes the memory: model
        optimizer.step()  # takes the memory: optimizer
        optimizer.zero_grad()
        after_step()


if __name__ == "__main__":
    train(*prepare(VARIANTS[0] if VARIANTS else "batch"))
