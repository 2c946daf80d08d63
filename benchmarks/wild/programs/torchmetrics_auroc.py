"""Trains a per-pixel classifier and tracks its area under the ROC curve.
The metric is updated at every step of one long epoch."""

import torch
from pace import ADVISED, FIXED, steps
from torchmetrics.classification import BinaryAUROC

torch.set_num_threads(1)
model = torch.nn.Conv2d(3, 1, kernel_size=1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
auroc = BinaryAUROC(thresholds=20 if FIXED else None)

for step in steps(pause=0.05):
    images = torch.randn(2, 3, 64, 64)
    masks = (images[:, :1] > 0).long()  # leaks
    logits = model(images)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, masks.float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    auroc.update(logits.detach().sigmoid(), masks)  # leaks
    if ADVISED == "reset" and step % 20 == 19:
        auroc.reset()
