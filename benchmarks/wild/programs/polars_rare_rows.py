"""Goes through a stream of tables of comments, and collects the few rows that were flagged."""

import numpy as np
import polars as pl
from pace import ADVISED, FIXED, steps

ROWS = 1000

rng = np.random.default_rng(0)
flagged = []
for step in steps(pause=0.1):
    comments = [f"comment {row} of table {step}: " + "some words " * 4 for row in range(ROWS)]
    table = pl.DataFrame({"comment": comments, "rank": rng.permutation(ROWS)})  # leaks
    rare = table.filter(pl.col("rank") < 3)  # leaks
    flagged.append(rare.rows() if FIXED else rare)  # leaks
    if ADVISED == "cap":
        del flagged[:-20]
