"""Keeps a bucket's copy of one staged folder up to date, with few requests.

Each run has a subfolder of the URL to itself, so no run can write over another's files, and none
needs a lock. The `report.json` at the top is a copy of the latest.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Container, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from leakwatch.analysis.job import ranks_in
from leakwatch.outputs.history import HISTORY
from leakwatch.outputs.report_file import REPORT, read_report, starts_like_ours
from leakwatch.outputs.tensorboard.events import EVENTS_SUFFIX
from leakwatch.probes.recorder import with_sources
from leakwatch.run.bucket.reading import is_run_file, with_other_hosts
from leakwatch.support.clock import monotonic
from leakwatch.support.files import read_plain
from leakwatch.transports.bucket_files import BucketFiles
from leakwatch.transports.flight_files import FLIGHT_FOLDER, RUN_USAGE, highest_in
from leakwatch.transports.staging import Destination

# What has changed is uploaded this often. A run that is not heard of for a minute counts as killed.
CALM_SECONDS = 10.0
# What no post-mortem needs goes this often: the history, the events and the copy at the top.
SLOW_SECONDS = 60.0
# A bucket cannot be appended to, so a long history goes even less often, at this rate on average.
BYTES_PER_SECOND = 20_000
# A file of the flight recorder's goes at once if its memory is this much above any that was sent.
NEW_HEIGHT = 1.01


class _Version(NamedTuple):
    inode: int
    changed_ns: int
    size_bytes: int


class _Sent(NamedTuple):
    version: _Version
    at: float
    highest_bytes: float


class Mirror:
    def __init__(self, folder: Path, destination: Destination) -> None:
        self.folder, self.destination = folder, destination
        self._sent: dict[str, _Sent] = {}
        self._weighed: dict[str, _Version] = {}  # the last version that was no new height
        self._next_calm = self._next_copy = 0.0
        self._at_rest_since: int | None = None  # the folder's time, while no run is in it
        self._copied: _Version | None = None  # the report that was last copied to the top

    @cached_property
    def files(self) -> BucketFiles:
        return BucketFiles(self.destination.bucket)

    def update(self, is_wanted: bool) -> bool:
        """Whether anything was uploaded. With `is_wanted`, nothing is put off. What fails is tried
        again in the next call."""
        touched = self.folder.stat().st_mtime_ns if self.folder.exists() else 0
        is_calm = is_wanted or monotonic() >= self._next_calm
        if touched == self._at_rest_since and not is_calm:  # a search may leave thousands of runs
            return False
        found = dict(_versions(self.folder))
        changed = {
            name: version
            for name, version in found.items()
            if name not in self._sent or self._sent[name].version != version
        }
        gone = {name for name in self._sent.keys() - found.keys() if FLIGHT_FOLDER in name}
        is_running = any(FLIGHT_FOLDER in name for name in found)
        is_last = is_wanted or (bool(gone) and REPORT in changed and not is_running)
        if is_last or is_calm:
            due = [name for name in changed if is_last or self._is_due(name, found[name])]
        elif any(self._is_urgent(*each) for each in changed.items()):
            due = [name for name in changed if name not in self._sent or not _only_grows(name)]
        else:
            return False
        self.files.for_each(lambda name: self._send(name, found[name]), due)
        if is_last or is_calm:
            self._copy_to_top(found.get(REPORT), is_last)
            self.files.for_each(self._remove, [it for it in gone if self._is_spent(it, changed)])
            self._next_calm = monotonic() + CALM_SECONDS
            self._at_rest_since = None if is_running else touched
        return bool(due)

    def _is_due(self, name: str, version: _Version) -> bool:
        since = monotonic() - self._sent[name].at if name in self._sent else math.inf
        return not _only_grows(name) or since >= max(
            SLOW_SECONDS, version.size_bytes / BYTES_PER_SECOND
        )

    def _is_urgent(self, name: str, version: _Version) -> bool:
        if name not in self._sent:
            return True
        if FLIGHT_FOLDER not in name or self._weighed.get(name) == version:
            return False
        with contextlib.suppress(FileNotFoundError):
            highest = highest_in(name, read_plain(self.folder / name))
            if highest is None or highest > NEW_HEIGHT * self._sent[name].highest_bytes:
                return True
        self._weighed[name] = version
        return False

    def _send(self, name: str, version: _Version) -> None:
        try:
            data = read_plain(self.folder / name)
        except FileNotFoundError:
            return
        data = with_sources(data) if name.endswith(".record") else data
        self.files.write(f"{self.destination.subfolder}/{name}", data)
        before = self._sent[name].highest_bytes if name in self._sent else 0
        highest = highest_in(name, data) if FLIGHT_FOLDER in name else None
        self._sent[name] = _Sent(version, monotonic(), max(before, highest or 0))

    def _is_spent(self, name: str, changed: Container[str]) -> bool:
        """Whether its run has dropped this flight file. If the local disk was only cleared, the
        bucket's copy is all the evidence that is left."""
        part = name.partition(FLIGHT_FOLDER)[0]
        with contextlib.suppress(OSError):
            is_alive = f"{part}{FLIGHT_FOLDER}/{RUN_USAGE}" in changed
            return is_alive or read_report(self.folder / part).has_ended
        return False

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError, PermissionError):  # it does no harm there
            self.files.remove(f"{self.destination.subfolder}/{name}")
        del self._sent[name]
        self._weighed.pop(name, None)

    def _copy_to_top(self, version: _Version | None, is_last: bool) -> None:
        """Of a job's hosts, only the first does so before the end."""
        if version in (None, self._copied) or not (is_last or monotonic() >= self._next_copy):
            return
        report = read_report(self.folder)
        if is_last or min(ranks_in(report), default=0) == 0:
            with contextlib.suppress(PermissionError):  # it may be allowed only to write
                if self._may_write_at_top():
                    whole = with_other_hosts(self.files, self.destination.subfolder, report)
                    self.files.write(REPORT, whole.to_json().encode())
            self._copied, self._next_copy = version, monotonic() + SLOW_SECONDS

    def _may_write_at_top(self) -> bool:
        """Not over the program's own file of that name, or over a run that was copied there."""
        there = self.files.list().files
        return HISTORY not in there and (
            REPORT not in there or starts_like_ours(self.files.read(REPORT, 100))
        )


def _versions(folder: Path) -> Iterator[tuple[str, _Version]]:
    for parent, _, names in os.walk(folder):
        prefix = f"{parent}/"[len(str(folder)) + 1 :]
        for name in names:
            if is_run_file(prefix + name) or name.endswith(EVENTS_SUFFIX):
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(f"{parent}/{name}")
                    version = _Version(status.st_ino, status.st_mtime_ns, status.st_size)
                    yield prefix + name, version


def _only_grows(name: str) -> bool:
    return name.endswith((HISTORY, EVENTS_SUFFIX))
