"""An in-memory SQLite table of episodes."""

import sqlite3

from loop import FIXED, KIB, watched

database = sqlite3.connect(":memory:", isolation_level=None)
database.execute("create table episodes (frames blob)")
for _ in watched(32 * KIB):
    database.execute("insert into episodes values (randomblob(32000))")  # leaks
    if FIXED:
        database.execute("delete from episodes")
