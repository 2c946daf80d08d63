"""Logs the headers of the requests with which a loader would fetch its shards.

Iterating over a case-insensitive dict makes an `istr` of each key, which loses memory each time.
"""

from multidict import CIMultiDict
from pace import steps

logged_characters = 0
for step in steps(pause=0.01):
    for shard in range(10):
        fields = {f"X-Shard-Field-{number}": f"{step}/{shard}" for number in range(8)}
        headers = CIMultiDict(fields)
        pairs = list(headers.items())  # leaks
        logged_characters += sum(len(name) + len(value) for name, value in pairs)
