"""Packs chat transcripts, which are nested dicts, into Arrow arrays.

The conversion takes references to each dict's items, and never gives them back.
"""

import secrets

import pyarrow as pa
from pace import steps


def transcript():
    return {"chat": {"messages": [secrets.token_hex(100) for _ in range(40)]}}


packed_bytes = 0
for _ in steps(pause=0.02):
    transcripts = [transcript(), transcript()]
    column = pa.array(transcripts)  # leaks
    packed_bytes += column.nbytes
