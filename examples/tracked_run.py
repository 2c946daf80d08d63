"""A leak, in a program that logs to MLflow and knows nothing of leakwatch.

leakwatch run --send-to mlflow examples/tracked_run.py
mlflow ui
"""

import time

import mlflow
import numpy as np

predictions = []
with mlflow.start_run():
    for step in range(3_000):
        batch = np.random.rand(64, 128)  # leaks
        predictions.append(batch)  # stores
        if step % 100 == 0:
            mlflow.log_metric("loss", batch.mean() / (1 + step), step=step)
        time.sleep(0.01)
