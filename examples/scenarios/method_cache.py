"""An unbounded `lru_cache` on a method, which keeps every instance."""

from functools import lru_cache

import numpy as np
from loop import FIXED, KIB, watched


class Level:
    @lru_cache(maxsize=16 if FIXED else None)  # noqa: B019
    def distances(self):
        return np.ones(2 * KIB)  # leaks


for _ in watched(16 * KIB):
    Level().distances()
