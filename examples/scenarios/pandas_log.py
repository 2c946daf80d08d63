"""A pandas frame of results that is extended for ever."""

import numpy as np
import pandas as pd
from loop import FIXED, KIB, watched

results = pd.DataFrame()
for _ in watched(64 * KIB):
    results = pd.concat([results, pd.DataFrame(np.ones((KIB, 8)))], ignore_index=True)  # leaks
    if FIXED:
        results = results.tail(KIB)
