"""The report of a run that was killed, from what it left in its folder."""

from __future__ import annotations

import socket
from collections import deque
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from leakwatch.analysis.oom.out_of_memory import explain_ending
from leakwatch.analysis.oom.peaks import with_last_records
from leakwatch.model.flight import Ending, RunUsage
from leakwatch.outputs.history import read_history
from leakwatch.report import Report
from leakwatch.run.deaths import ending_now
from leakwatch.run.flight_files import read_recordings
from leakwatch.support.clock import timestamp

# Any later than this after the run's last look, the cgroup may have counted another's kill.
FRESH_SECONDS = 20.0
DAMAGED = (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError)


def examined(folder: Path, last: Report, status: int | None = None) -> Report:
    """`last` says that it is running, and it is not. A negative `status` is a signal."""
    last = replace(last, state="killed" if status is None or status < 0 else "finished")
    try:
        if recordings := read_recordings(folder):
            ending = _ending(folder, recordings.flight, last, status)
            last = replace(last, peaks=with_last_records(last, recordings))
            if found := explain_ending(recordings, ending, last):
                updated = max(last.updated or 0, found.time or 0)
                return replace(last, out_of_memory=found, step=found.step, updated=updated)
    except DAMAGED as error:
        return replace(last, notes=(*last.notes, f"The flight records cannot be read: {error}"))
    return last


def _ending(folder: Path, flight: RunUsage, last: Report, status: int | None) -> Ending:
    pid, is_here = (
        flight.processes[0].pid,
        last.nodes and last.nodes[0].host == socket.gethostname(),
    )
    is_fresh = status is not None or (is_here and timestamp() - flight.time < FRESH_SECONDS)
    ending = ending_now(pid, status, flight.kill_count_file) if is_fresh else Ending(pid)
    return ending._replace(descriptors_per_second=_descriptors_per_second(folder))


def _descriptors_per_second(folder: Path) -> float:
    """Of the main process: the slower of its last two gains, since one may be a pool's start."""
    points = [
        (record.seconds, next(iter(record.processes.values()))["descriptors"] or 0)
        for record in deque(read_history(folder), maxlen=3)
    ]
    rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(points) if b[0] > a[0]]
    return min(rates) if len(rates) == 2 else 0.0
