"""The folders of a session's calls. Calls that want the same one add to the same files."""

from __future__ import annotations

from pathlib import Path

from leakwatch.probes.ranks import Rank
from leakwatch.run.publisher import Publisher
from leakwatch.support.boundary import Boundary
from leakwatch.support.buckets import Bucket

# A search may give each trial a folder of its own, so only the latest are remembered.
MOST_KEPT = 8


class Publishers:
    def __init__(self) -> None:
        self._by_folder: dict[object, Publisher] = {}

    def for_folder(
        self, wanted: Path | Bucket | None, rank: Rank | None, boundary: Boundary
    ) -> Publisher:
        key = wanted, wanted or Path.cwd(), rank and rank.number
        publisher = self._by_folder.pop(key, None) or Publisher(wanted, rank, boundary)
        self._by_folder = dict([*self._by_folder.items(), (key, publisher)][-MOST_KEPT:])
        return publisher
