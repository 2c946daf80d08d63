"""Publishes a forecaster's latest predictions as JSON records.
Each row has a time stamp with a time zone."""

import os

import numpy as np
import pandas as pd
from pace import steps

HORIZON = 1000

rng = np.random.default_rng(0)
start = pd.Timestamp("2024-01-01", tz="UTC")

with open(os.devnull, "w") as sink:
    for step in steps(pause=0.05):
        times = pd.date_range(start + pd.Timedelta(hours=step), periods=HORIZON, freq="min")
        forecast = pd.DataFrame({"time": times, "load": rng.normal(size=HORIZON).cumsum()})
        sink.write(forecast.to_json(orient="records"))  # leaks
