"""A torchmetrics metric that is updated for ever and never reset."""

import torch
from loop import FIXED, KIB, watched
from torchmetrics import CatMetric

predictions = CatMetric()
for step in watched(16 * KIB):
    predictions.update(torch.ones(4 * KIB))  # leaks
    if FIXED and step % 50 == 0:
        predictions.reset()
