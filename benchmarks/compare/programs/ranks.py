"""Two ranks of `DistributedDataParallel` on the CPU."""

import numpy as np
import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
features = torch.from_numpy(np.random.rand(4096, 256).astype("float32"))
if distributed.get_rank() == 1:
    features += 1
    # change: rank
layers = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters())
for batch in features.split(64):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
distributed.destroy_process_group()
