"""Work for libraries that bring an allocator of their own, with its locks and fork handlers.

Each function imports one library and returns its jobs. A job takes a number of rows, maps and frees
megabytes, and gives an exact answer.
"""


def polars():
    import polars as pl

    def table(rows):
        return pl.select(id=pl.int_range(rows)).with_columns(key=pl.col("id") * 7919 % 1009)

    def group(rows):
        return table(rows).group_by("key").agg(pl.col("id").sum()).sort("key").row(5)

    def join(rows):
        return table(rows).join(table(rows // 2), on="id")["key_right"].sum()

    def sort_strings(rows):
        return table(rows)["id"].cast(pl.String).sort()[rows // 2]

    return group, join, sort_strings


def pyarrow():
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    def table(rows):
        return pa.table({"id": np.arange(rows), "key": np.arange(rows) * 7919 % 1009})

    def group(rows):
        return table(rows).group_by("key").aggregate([("id", "sum")]).sort_by("key")[1][5].as_py()

    def write_and_read(rows):
        pq.write_table(table(rows), sink := pa.BufferOutputStream())
        return pc.sum(pq.read_table(pa.BufferReader(sink.getvalue()))["key"]).as_py()

    def multiply_in_each_pool(rows):
        names = sorted(pa.supported_memory_backends())  # jemalloc, mimalloc and the system's
        sums = []
        for pool in (getattr(pa, f"{name}_memory_pool")() for name in names):
            sums.append(pc.sum(pc.multiply(table(rows)["id"], 3, memory_pool=pool)).as_py())
            pool.release_unused()
        return sums

    return group, write_and_read, multiply_in_each_pool


def duckdb():
    import duckdb

    def ask(query, rows):
        with duckdb.connect(config={"threads": 2, "autoinstall_known_extensions": False}) as base:
            base.sql(f"create table t as select range id, id * 7919 % 1009 k from range({rows})")
            return base.sql(query).fetchall()

    def group(rows):
        return ask("select k, sum(id) from t group by k order by k limit 2", rows)

    def join(rows):
        return ask("select sum(a.k) from t a join t b on a.id = 2 * b.id", rows)

    def sort_strings(rows):
        return ask(f"select id::text s from t order by s limit 1 offset {rows // 2}", rows)

    return group, join, sort_strings
