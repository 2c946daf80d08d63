"""One array that is replaced by a longer one at each step."""

import numpy as np
from loop import FIXED, KIB, watched


class Statistics:
    returns = np.empty(0)

    def add(self):
        self.returns = np.concatenate([self.returns, np.ones(8 * KIB)])  # leaks
        if FIXED:
            self.returns = self.returns.sum(keepdims=True)


statistics = Statistics()
for _ in watched(64 * KIB):
    statistics.add()
