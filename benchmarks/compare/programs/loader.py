"""A plain torch loop in a function, whose loader starts new workers for each epoch."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __init__(self):
        self.images = np.random.randint(0, 255, (1536, 3, 32, 32), np.uint8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        # change: worker
        return torch.from_numpy(self.images[index]) / 255, index % 10


def evaluate(model, images):
    with torch.no_grad():
        model(torch.from_numpy(images.images[:64]) / 255)
    # change: brief


def main():
    images = Images()
    # change: stays
    layers = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(32 * 49, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        for batch, labels in DataLoader(images, 64, shuffle=True, num_workers=2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
        evaluate(model, images)


main()
