"""Examines what ends while the main process lives: a worker, or the run itself with an error."""

from __future__ import annotations

import os
import signal
from dataclasses import replace

from leakwatch.analysis.oom.out_of_memory import explain_ending
from leakwatch.model.flight import Ending, Raised, Recordings, RunUsage
from leakwatch.model.readings import MIB
from leakwatch.probes import limits, recorder
from leakwatch.process import device_failures
from leakwatch.report import OutOfMemory, Report
from leakwatch.run.meter import Meter
from leakwatch.support.clock import timestamp
from leakwatch.transports import flight_files

# A worker's status, or the error that its death gives the main process, is waited for this long.
AFTERMATH_SECONDS = 10.0
# Processes that end within this time of each other were ended together.
TOGETHER_SECONDS = 1.0
# A smaller process that is gone, with no status to show how, is taken to have finished.
LEAST_VICTIM_BYTES = 32 * MIB
_ENDED_BY_THE_PROGRAM = (0, -signal.SIGINT, -signal.SIGTERM)


class Deaths:
    def __init__(self, meter: Meter) -> None:
        self.out_of_memory: OutOfMemory | None = None  # of a worker
        self.vanished: dict[int, RunUsage] = {}  # by pid, with the last look that had each
        self._meter = meter

    def fullest(self, now: RunUsage) -> RunUsage:
        """Where processes are killed one by one, the main one may see the others' memory go first."""
        recent = (it for it in self.vanished.values() if now.time - it.time < TOGETHER_SECONDS)
        return max([now, *recent], key=lambda it: sum(each.own_bytes for each in it.processes))

    def examine_workers(self, before: RunUsage, now: RunUsage, last: Report) -> None:
        gone = {each.pid for each in before.processes} - {each.pid for each in now.processes}
        self.vanished |= dict.fromkeys(gone, before)
        largest = max(before.processes, key=lambda each: each.own_bytes).pid
        if largest in gone and self._meter.status_of(largest) is None:
            self._examine(before, ending_now(largest)._replace(may_be_orderly=True), last)
        for pid, flight in list(self.vanished.items()):
            status = self._meter.status_of(pid)
            if status is None and now.kill_count == flight.kill_count:
                if now.time - flight.time < AFTERMATH_SECONDS:
                    continue
            elif status not in _ENDED_BY_THE_PROGRAM:
                self._examine(flight, ending_now(pid, status), last)
            del self.vanished[pid]
        self._meter.forget_all_but(self.vanished)

    def examine_error(self, raised: Raised, now: RunUsage, last: Report) -> OutOfMemory | None:
        """The error that ends the run may be the first sign that a worker was killed."""
        if raised.resource == "gpu":
            return self._examine_device_error(raised, now, last) or self.out_of_memory
        for pid, flight in self.vanished.items() if not raised.resource else ():
            self._examine(flight, ending_now(pid, self._meter.status_of(pid)), last)
        if self._has_just_explained(now):
            return self.out_of_memory
        ending = ending_now(os.getpid())._replace(raised=raised)
        return explain_ending(recordings_at(self.fullest(now)), ending, last) or self.out_of_memory

    def _examine_device_error(
        self, raised: Raised, now: RunUsage, last: Report
    ) -> OutOfMemory | None:
        """A worker's is raised again in the main process."""
        theirs = max(
            device_failures.of_workers(now.spool, raised), key=lambda it: it.time or 0, default=None
        )
        own = None
        if theirs is None or device_failures.has_failed_since(theirs.time or 0):
            own = device_failures.explain_own(
                raised, (now.step or 0) - now.first_step, last.findings
            )
        found = own or theirs
        return found and _placed(found, self.vanished.get(found.pid, now), last)

    def _has_just_explained(self, flight: RunUsage) -> bool:
        known = self.out_of_memory
        return known is not None and flight.time - (known.time or 0) < AFTERMATH_SECONDS

    def _examine(self, flight: RunUsage, ending: Ending, last: Report) -> None:
        """Workers that die together get one post-mortem."""
        size = next(each.own_bytes for each in flight.processes if each.pid == ending.pid)
        if self._has_just_explained(flight):
            return
        failures = device_failures.of_workers(flight.spool) if not ending.may_be_orderly else ()
        if failure := next(
            (each for each in failures if each.pid == ending.pid and ending.status != 0), None
        ):
            self.out_of_memory = _placed(failure, flight, last)
        elif ending.status or size >= LEAST_VICTIM_BYTES:
            found = explain_ending(recordings_at(flight), ending, last)
            self.out_of_memory = found or self.out_of_memory


def _placed(found: OutOfMemory, flight: RunUsage, last: Report) -> OutOfMemory:
    """With what only the main process knows."""
    name = next((each.name for each in flight.processes if each.pid == found.pid), "worker")
    uses = tuple(replace(use, processes=(name,)) for use in found.uses)
    node = last.processes[0].node if last.processes else None
    return replace(found, process=name, node=node, step=flight.step, uses=uses)


def ending_now(pid: int, status: int | None = None, count_file: str | None = None) -> Ending:
    """With what the kernel says just afterwards."""
    count = limits.read_kill_count(count_file or limits.kill_count_file())
    return Ending(pid, timestamp(), status, None, count, limits.read_shared_memory_limit())


def recordings_at(flight: RunUsage) -> Recordings:
    """With this process's lines as they are now, but at the time of the look."""
    recordings = flight_files.read_records(flight)
    if own := recorder.record_now():
        records = {**recordings.records, own.pid: replace(own, time=flight.time)}
        return replace(recordings, records=records)
    return recordings
