"""How far this process's memory rises within one stretch of the program, however briefly."""

from __future__ import annotations

import ctypes
import os
from collections import Counter
from dataclasses import replace
from io import FileIO

from leakwatch.model.flight import Record, RecordedLine
from leakwatch.probes import recorder
from leakwatch.probes.allocators import is_malloc_glibcs
from leakwatch.probes.procfs import Status, read_status
from leakwatch.support.background import BackgroundThread
from leakwatch.support.clock import real_seconds
from leakwatch.support.extension import native

# As often as the flight recorder looks while memory rises.
LOOK_SECONDS = 0.01


class HighWater:
    """The kernel's mark gives the height, and the flight recorder the lines. It starts when made."""

    def __init__(self) -> None:
        self._before = recorder.record_now()  # there is one if a watch has the recorder running
        self._highest: tuple[int, bytes] = (0, b"")  # RSS, and the record that was taken at it
        self._is_looking = bool(self._before)
        self._thread = BackgroundThread(self._look)
        if self._before:
            self._thread.submit(lambda: None)
        if is_malloc_glibcs():  # or the program could fill what malloc has kept, unseen
            ctypes.CDLL(None).malloc_trim(0)
        if not self._before:
            recorder.start(None)
        self.is_exact = _reset_kernels_mark()
        self._start = _status()

    def _look(self) -> float | None:
        """A watch's recorder keeps only the record of the whole run's peak."""
        if self._is_looking and (rss := _status().rss_bytes) > self._highest[0]:
            self._highest = rss, native.record_now()
        return LOOK_SECONDS / real_seconds(1) if self._is_looking else None

    def finish(self) -> tuple[int, list[RecordedLine]]:
        """The rise and its lines. Neither has what imports took, or the pages of libraries' files."""
        start, end, before = self._start, _status(), self._before
        self._is_looking = False
        self._thread.wait()
        records = [recorder.record_of_peak(start.rss_bytes), recorder.record_now()]
        if before:
            records += [recorder.parse_record(self._highest[1])] if self._highest[1] else []
        else:
            recorder.stop()
        fresh = (it for it in records if it and not (before and it.time < before.time))
        record = max(fresh, key=lambda it: it.rss_bytes, default=None)
        highest = (self.is_exact and end.high_water_bytes) or end.rss_bytes
        rise = highest - start.rss_bytes - max((end.file_bytes or 0) - (start.file_bytes or 0), 0)
        if not record:
            return rise, []
        imported = record.imported_bytes - (before.imported_bytes if before else 0)
        rise = max(rise, record.anonymous_bytes - start.anonymous_bytes) - max(imported, 0)
        return rise, _new_lines(record, before)


def _status() -> Status:
    return read_status(os.getpid()) or Status(0, 0, 0)


def _reset_kernels_mark() -> bool:
    """Sets VmHWM to the present RSS (proc_pid_clear_refs(5)). Some sandboxes have neither."""
    try:
        with FileIO("/proc/self/clear_refs", "w") as file:  # tests often mock `open`
            file.write(b"5")
    except OSError:
        return False
    return bool(_status().high_water_bytes)


def _new_lines(record: Record, before: Record | None) -> list[RecordedLine]:
    resident, allocated = Counter[str](), Counter[str]()
    for line in before.lines if before else ():
        resident[line.place] += line.resident_bytes
        allocated[line.place] += line.allocated_bytes
    return [
        replace(
            line,
            resident_bytes=max(line.resident_bytes - resident[line.place], 0),
            allocated_bytes=line.allocated_bytes - allocated[line.place],
        )
        for line in record.lines
        if line.allocated_bytes > allocated[line.place]
    ]
