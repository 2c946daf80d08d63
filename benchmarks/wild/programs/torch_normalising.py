"""Trains a network that has a normalising layer of the program's own."""

import torch
from pace import ADVISED, FIXED, steps

torch.set_num_threads(1)


class Normalise(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def forward(self, batch):
        mean, variance = batch.mean(0), batch.var(0)  # leaks
        with torch.set_grad_enabled(not FIXED):
            self.centre = 0.9 * self.centre + 0.1 * mean  # leaks
            self.spread = 0.9 * self.spread + 0.1 * variance  # leaks
        if ADVISED == "detach":
            self.centre, self.spread = self.centre.detach(), self.spread.detach()
        return (batch - mean) / (variance + 1e-5).sqrt()


layers = [each for _ in range(2) for each in (torch.nn.Linear(32, 32), Normalise(32))]
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _step in steps(pause=0.02):
    batch = torch.randn(16, 32)
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
