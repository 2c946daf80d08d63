"""How a run is asked what takes its memory: a number in a file of its folder.

So only those who may write there can ask. The number travels down with the instructions, and each
process puts it in its answer, which travels up in its snapshot.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from leakwatch.support.clock import timestamp
from leakwatch.support.files import read_plain, refuse_planted_links, write_bytes

REQUEST = ".leakwatch.request"
_LONGEST_BYTES = 18  # so that it fits in the instructions


def next_request(after: int = 0) -> int:
    """A time in microseconds, which stays in order even if another host's clock is ahead."""
    return max(int(timestamp() * 1e6), after + 1)


def read_request(folder: Path) -> int:
    """0 if there is none."""
    with contextlib.suppress(OSError, ValueError):
        return int(read_plain(folder / REQUEST, _LONGEST_BYTES))
    return 0


def write_request(folder: Path, request: int) -> None:
    refuse_planted_links(folder)
    draft = folder / f"{REQUEST}.{os.getpid()}"
    write_bytes(draft, str(request).encode())
    draft.replace(folder / REQUEST)


def remove_request(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / REQUEST).unlink()
