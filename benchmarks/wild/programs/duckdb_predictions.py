"""Adds each batch's mean score by class to a database, all in one transaction."""

import duckdb
import numpy as np
import pandas as pd
from pace import ADVISED, FIXED, steps

ROWS = 8000

rng = np.random.default_rng(0)
database = duckdb.connect(config={"threads": 1})
database.execute("CREATE TABLE means (label BIGINT, score DOUBLE)")
database.begin()
for step in steps(pause=0.2):
    labels, scores = rng.integers(3, size=ROWS), rng.random(ROWS)  # leaks
    batch = pd.DataFrame({"label": labels, "score": scores})  # leaks
    if not FIXED:  # without this, the query finds the variable by its name
        database.register("batch", batch)  # leaks
    database.execute("INSERT INTO means SELECT label, avg(score) FROM batch GROUP BY label")
    if not FIXED:
        database.unregister("batch")
    if ADVISED == "remake" and step % 10 == 9:
        database.commit()  # or its rows would go with it
        database = database.cursor()  # a new connection to the same tables
        database.begin()
database.commit()
