"""A Parquet reader that keeps all that it has read, in Arrow's own pool."""

import tempfile

import pyarrow as pa
import pyarrow.parquet
from loop import FIXED, KIB, watched

ROWS = 16 * KIB
group = pa.table({"reward": pa.array(range(ROWS), pa.float64())})
with tempfile.NamedTemporaryFile() as file:
    with pa.parquet.ParquetWriter(
        file.name, group.schema, compression=None, use_dictionary=False
    ) as writer:
        for _ in range(4000):
            writer.write_table(group)
    batches = pa.parquet.ParquetFile(file.name, pre_buffer=not FIXED).iter_batches(ROWS)
    for _ in zip(watched(32 * KIB), batches, strict=False):  # leaks
        pass
