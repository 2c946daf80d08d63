"""Arrow arrays, which have an allocator of their own, kept in a list."""

import pyarrow as pa
import pyarrow.compute as pc
from loop import FIXED, KIB, watched

rewards, batches = pa.array(range(4 * KIB)), []
for _ in watched(32 * KIB):
    batches.append(pc.add(rewards, 1))  # leaks
    if FIXED:
        batches.clear()
