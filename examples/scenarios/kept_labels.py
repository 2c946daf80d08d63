"""Labels that are kept as a loader's worker sent them, each in shared memory of its own."""

import torch
from loop import FIXED, MIB, watched

batches = iter(torch.utils.data.DataLoader(range(10**6), batch_size=16, num_workers=1))
labels = []
for _ in watched(MIB // 10):
    batch = next(batches)  # leaks
    labels.append(batch.clone() if FIXED else batch)
