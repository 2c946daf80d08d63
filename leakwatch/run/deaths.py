"""Finds out whether a lack of memory ended a worker, or caused the error that ends the run."""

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

# How long to wait for a dead worker's exit status, or for the error that its death causes here.
AFTERMATH_SECONDS = 10.0
# Processes that end within this time of each other were ended together.
TOGETHER_SECONDS = 1.0
# A process below this size that disappears with no known status is taken to have finished.
LEAST_VICTIM_BYTES = 32 * MIB
_ENDED_BY_THE_PROGRAM = (0, -signal.SIGINT, -signal.SIGTERM)


class Deaths:
    def __init__(self, meter: Meter) -> None:
        self.out_of_memory: OutOfMemory | None = None  # of a worker
        self.vanished: dict[int, RunUsage] = {}  # by pid: the last measurement with that process
        self._meter = meter

    def fullest(self, now: RunUsage) -> RunUsage:
        """The largest recent measurement. In a kill of all, the workers' memory may be freed first."""
        recent = (it for it in self.vanished.values() if now.time - it.time < TOGETHER_SECONDS)
        return max([now, *recent], key=lambda it: sum(each.own_bytes for each in it.processes))

    def examine_workers(self, before: RunUsage, now: RunUsage, last: Report) -> None:
        gone = {each.pid for each in before.processes} - {each.pid for each in now.processes}
        self.vanished |= dict.fromkeys(gone, before)
        largest = max(before.processes, key=lambda each: each.own_bytes).pid
        if largest in gone and self._meter.status_of(largest) is None:
            self._examine(before, ending_now(largest)._replace(may_be_orderly=True), last)
        for pid, run_usage in list(self.vanished.items()):
            status = self._meter.status_of(pid)
            if status is None and now.kill_count == run_usage.kill_count:
                if now.time - run_usage.time < AFTERMATH_SECONDS:
                    continue
            elif status not in _ENDED_BY_THE_PROGRAM:
                self._examine(run_usage, ending_now(pid, status), last)
            del self.vanished[pid]
        self._meter.forget_all_but(self.vanished)

    def examine_error(self, raised: Raised, now: RunUsage, last: Report) -> OutOfMemory | None:
        """The error that ends the run may be the first sign that a worker was killed."""
        if raised.resource == "gpu":
            return self._examine_device_error(raised, now, last) or self.out_of_memory
        for pid, run_usage in self.vanished.items() if not raised.resource else ():
            self._examine(run_usage, ending_now(pid, self._meter.status_of(pid)), last)
        if self._has_just_explained(now):
            return self.out_of_memory
        ending = ending_now(os.getpid())._replace(raised=raised)
        return explain_ending(recordings_at(self.fullest(now)), ending, last) or self.out_of_memory

    def _examine_device_error(
        self, raised: Raised, now: RunUsage, last: Report
    ) -> OutOfMemory | None:
        """The failure may be a worker's, whose error was raised again in the main process."""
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

    def _has_just_explained(self, run_usage: RunUsage) -> bool:
        known = self.out_of_memory
        return known is not None and run_usage.time - (known.time or 0) < AFTERMATH_SECONDS

    def _examine(self, run_usage: RunUsage, ending: Ending, last: Report) -> None:
        """Workers that die together get one post-mortem."""
        size = next(each.own_bytes for each in run_usage.processes if each.pid == ending.pid)
        if self._has_just_explained(run_usage):
            return
        failures = device_failures.of_workers(run_usage.spool) if not ending.may_be_orderly else ()
        if failure := next(
            (each for each in failures if each.pid == ending.pid and ending.status != 0), None
        ):
            self.out_of_memory = _placed(failure, run_usage, last)
        elif ending.status or size >= LEAST_VICTIM_BYTES:
            found = explain_ending(recordings_at(run_usage), ending, last)
            self.out_of_memory = found or self.out_of_memory


def _placed(found: OutOfMemory, run_usage: RunUsage, last: Report) -> OutOfMemory:
    """Adds what only the main process knows: the process's name, its node and the step."""
    name = next((each.name for each in run_usage.processes if each.pid == found.pid), "worker")
    uses = tuple(replace(use, processes=(name,)) for use in found.uses)
    node = last.processes[0].node if last.processes else None
    return replace(found, process=name, node=node, step=run_usage.step, uses=uses)


def ending_now(pid: int, status: int | None = None, count_file: str | None = None) -> Ending:
    """How a process has just ended, with the kernel's count of kills and the use of /dev/shm."""
    count = limits.read_kill_count(count_file or limits.kill_count_file())
    return Ending(pid, timestamp(), status, None, count, limits.read_shared_memory_limit())


def recordings_at(run_usage: RunUsage) -> Recordings:
    """Every process's last record, with a fresh one for this process, dated as `run_usage` is."""
    recordings = flight_files.read_records(run_usage)
    if own := recorder.record_now():
        records = {**recordings.records, own.pid: replace(own, time=run_usage.time)}
        return replace(recordings, records=records)
    return recordings
