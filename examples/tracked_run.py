"""A leak, in a program that logs to MLflow and knows nothing of leakwatch.

leakwatch run --send-to mlflow examples/tracked_run.py
mlflow ui
"""

import time

import mlflow
import torch

model = torch.nn.Linear(256, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = []
with mlflow.start_run():
    for step in range(3_000):
        batch = torch.randn(64, 256)  # leaks
        batches.append(batch)  # stores
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            mlflow.log_metric("loss", loss.item(), step=step)
        time.sleep(0.01)
