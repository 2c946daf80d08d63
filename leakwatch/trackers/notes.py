"""The file in a run's folder that says which tracker runs a post-mortem belongs to.

It only ever says where. Whether anything is sent is up to the `send_to` of the process that reads it.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from leakwatch.model.codec import from_plain, to_plain
from leakwatch.support.files import plain_opener, refuse_planted_links, write_bytes
from leakwatch.trackers import NOTES
from leakwatch.trackers.client import Address

_LARGEST_BYTES = 64 * 1024


class Note(NamedTuple):
    address: Address
    identity: str  # of the process that has opened the run
    told: str = ""  # the trouble in the last diagnosis that arrived
    is_answering: bool = True


def write_notes(folder: Path, notes: tuple[Note, ...]) -> None:
    draft = folder / f"{NOTES}.{os.getpid()}.tmp"
    write_bytes(draft, json.dumps(to_plain(notes)).encode())
    with contextlib.suppress(OSError):  # a mounted bucket has no modes
        draft.chmod(0o600)
    draft.replace(folder / NOTES)


def read_notes(folder: Path) -> tuple[Note, ...]:
    """Another user's file is passed over, since it could name a server that collects credentials."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        refuse_planted_links(folder)
        with open(folder / NOTES, "rb", opener=plain_opener) as file:
            if not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid == os.geteuid():
                return from_plain(tuple[Note, ...], json.loads(file.read(_LARGEST_BYTES)))
    return ()
