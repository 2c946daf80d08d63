"""Reads a Parquet data set afresh for each epoch."""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from pace import steps

rng = np.random.default_rng(0)
with tempfile.TemporaryDirectory() as folder:
    columns = {f"feature_{index}": rng.random(6000) for index in range(8)}
    ds.write_dataset(pa.table(columns), folder, format="parquet")
    rows = 0
    for _epoch in steps(pause=0.5):
        rows += ds.dataset(folder).to_table().num_rows  # leaks
