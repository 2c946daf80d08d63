"""A variational autoencoder of small binary pictures, trained by Pyro's stochastic inference."""

import gc
import itertools
import sys
import time

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.optim import ClippedAdam
from torch import nn
from torch.utils.data import DataLoader

SIDE, LATENT, HIDDEN = 20, 16, 256


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(SIDE**2, HIDDEN), nn.Softplus(), nn.Linear(HIDDEN, 2 * LATENT)
        )
        self.decoder = nn.Sequential(
            nn.Linear(LATENT, HIDDEN), nn.Softplus(), nn.Linear(HIDDEN, SIDE**2)
        )

    def model(self, pictures):
        pyro.module("decoder", self.decoder)
        with pyro.plate("data", len(pictures)):
            code = pyro.sample("code", dist.Normal(torch.zeros(LATENT), 1.0).to_event(1))
            pixels = dist.Bernoulli(logits=self.decoder(code)).to_event(1)
            pyro.sample("pixels", pixels, obs=pictures)

    def guide(self, pictures):
        pyro.module("encoder", self.encoder)
        with pyro.plate("data", len(pictures)):
            mean, log_scale = self.encoder(pictures).chunk(2, dim=-1)
            pyro.sample("code", dist.Normal(mean, log_scale.exp()).to_event(1))


def discs(count):
    grid = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).float()
    centres, radii = torch.rand(count, 2) * SIDE, 2 + 5 * torch.rand(count, 1)
    return (torch.cdist(centres, grid) < radii).float()


seconds = float(sys.argv[1])
pyro.set_rng_seed(0)
train, test = discs(16_000), discs(3_000)
autoencoder, optimizer = Autoencoder(), ClippedAdam({"lr": 1e-3})
inference = SVI(autoencoder.model, autoencoder.guide, optimizer, Trace_ELBO())

print("training begins")
deadline, train_losses, test_losses = time.monotonic() + seconds, [], []
for epoch in itertools.count():
    batches = DataLoader(train, batch_size=128, shuffle=True)
    train_losses.append(sum(inference.step(batch) for batch in batches) / len(train))
    batches = DataLoader(test, batch_size=500)
    test_losses.append(sum(inference.evaluate_loss(batch) for batch in batches) / len(test))
    print(f"epoch {epoch}: loss {train_losses[-1]:.2f}, held out {test_losses[-1]:.2f}")

    if epoch % 5 == 0:
        pyro.get_param_store().save("parameters.pt")
        optimizer.save("optimizer.pt")
        posterior = Predictive(autoencoder.model, guide=autoencoder.guide, num_samples=20)
        codes = posterior(test[:500])["code"].mean(0).reshape(-1, LATENT)
        figure, (left, right) = plt.subplots(1, 2)
        left.plot(train_losses)
        left.plot(test_losses)
        right.scatter(codes[:, 0], codes[:, 1], s=4)
        figure.savefig("progress.png")
        plt.close(figure)
        gc.collect()  # a closed figure is a cycle, and full collections are rare here
    if time.monotonic() > deadline:
        break
print(f"training is done: held-out loss {test_losses[-1]:.2f}")
