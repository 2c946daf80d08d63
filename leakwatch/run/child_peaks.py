"""The peaks of workers that came and went between two searches, as a short epoch's workers do.

The flight recorder of a worker that has grown leaves the record of its peak in the spool.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import psutil

from leakwatch.analysis.oom.peaks import breakdown_of
from leakwatch.analysis.roster import relabel
from leakwatch.model.flight import Record
from leakwatch.probes import torch_loaders
from leakwatch.report import Peak, Process, Report
from leakwatch.transports.flight_files import read_record

# A pool may leave thousands, which are all alike.
MOST_AT_ONCE = 32


def take_unseen(spool: str, seen: Collection[int], covered: Collection[int]) -> list[Report]:
    """A snapshot for each such worker, the earliest first. Their files are removed.

    Those in `covered` have been reported in another way, as actors and ranks are.
    """
    pids = (int(path.stem) for path in Path(spool).glob("*.peak") if path.stem.isdigit())
    ended = [pid for pid in pids if pid not in seen and not psutil.pid_exists(pid)]
    unseen = [pid for pid in ended if pid not in covered]
    records = [read_record(spool, pid, "peak") for pid in unseen[:MOST_AT_ONCE]]
    for pid in ended:
        remove_peak(spool, pid)
    return [_snapshot(it) for it in sorted(filter(None, records), key=lambda record: record.time)]


def remove_peak(spool: str, pid: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(f"{spool}/{pid}.peak")


def _snapshot(record: Record) -> Report:
    is_loader = record.name == torch_loaders.PROCESS_NAME
    role, command = (torch_loaders.ROLE, None) if is_loader else ("other", record.name)
    process = Process(record.pid, role, command=command, watched="outside")
    peak = Peak(bytes=record.rss_bytes, step=record.step or None, time=record.time)
    peak = replace(peak, breakdown=breakdown_of(record.rss_bytes, record, None))
    return relabel(Report(processes=(process,), peaks=(peak,)))
