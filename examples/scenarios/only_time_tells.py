"""No leak, though it looks like one at first: a long rollout in a list, or a hand-evicted cache."""

import numpy as np
from loop import KIB, options, watched

(what,) = options.variant
kept = {}
for step in watched(8 * KIB):
    kept[step] = np.ones(KIB)
    if what == "rollout" and len(kept) == 7680:
        kept.clear()
    elif what == "cache":
        kept.pop(step - 2560, None)
