"""Fits a daily profile to shards of time-stamped events, one shard at a time.
The hour of each event comes from the `.dt` accessor."""

import gc

import numpy as np
import pandas as pd
from pace import ADVISED, steps

EVENTS = 20_000

rng = np.random.default_rng(0)
profile = np.zeros(24)


def load_shard():
    seconds = rng.integers(1_600_000_000, 1_700_000_000, size=EVENTS)
    return pd.Series(seconds.astype("datetime64[s]"))  # leaks


for _step in steps(pause=0.05):
    times = load_shard()
    hours = times.dt.hour.to_numpy()  # leaks
    examples = [{"hour": hour, "weight": 1.0} for hour in hours[:8000].tolist()]
    for example in examples:
        profile[example["hour"]] += example["weight"]
    del examples
    if ADVISED == "collect":
        gc.collect()
