"""Streams a large Parquet file in small batches.

With `pre_buffer`, the reader keeps every range that it has read. The workaround turns that off.
"""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pace import FIXED, steps

# 400 MiB, of which a minute reads less than half.
GROUPS, GROUP_ROWS = 800, 2**16

with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
    group = pa.table({"feature": np.random.default_rng(0).random(GROUP_ROWS)})
    with pq.ParquetWriter(file.name, group.schema, use_dictionary=False) as writer:
        for _ in range(GROUPS):
            writer.write_table(group)

    reader = pq.ParquetFile(file.name, pre_buffer=not FIXED)  # leaks
    batches = reader.iter_batches(GROUP_ROWS // 4)  # leaks
    rows = 0
    for _ in steps(pause=0.05):
        rows += next(batches).num_rows  # leaks
