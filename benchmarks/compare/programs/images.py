"""Large batches from four workers, with `LeakWatch`. The allocator's holes move its peak by a tenth."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from leakwatch import LeakWatch


class Images(Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        # change: worker
        return torch.from_numpy(np.ones((3, 192, 192), np.float32)), index % 10


layers = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
# change: before the watch
with LeakWatch() as watch:
    # change: stays
    for _ in range(2):
        for batch, labels in DataLoader(Images(), 64, num_workers=4):
            nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            watch.step()
