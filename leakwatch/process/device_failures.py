"""Looks at each failure of a GPU's allocator before the stack unwinds, and keeps the last.

Most are caught, so nothing is said until one ends the run. A failure *stands* until the program makes
a step or goes on allocating. The process may get no chance to speak, so each failure's explanation is
sent out as it happens, and again once it no longer stands.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from leakwatch.analysis.oom.device import explain_failure
from leakwatch.analysis.oom.other_errors import (
    as_fatal,
    as_refused_outside,
    is_full,
    likely_need_bytes,
    room_bytes,
)
from leakwatch.analysis.oom.pool import idle_pool, with_advice
from leakwatch.model.device_memory import Failure
from leakwatch.model.flight import DeviceRefusal, Raised
from leakwatch.model.readings import MIB
from leakwatch.probes import recorder
from leakwatch.probes.devices import cuda_aftermath, cuda_counters, cuda_failure
from leakwatch.process import pool_failures, saved_blocks
from leakwatch.process.device_facts import with_segments_and_owners
from leakwatch.process.progress import RunClock
from leakwatch.report import Finding, OutOfMemory
from leakwatch.support.background import BackgroundThread
from leakwatch.support.boundary import Boundary
from leakwatch.support.budget import Budget
from leakwatch.support.extension import AVAILABLE, native
from leakwatch.support.forks import register_at_fork
from leakwatch.transports import refusals, routes

# Copies of the heap for failures may take this share of a core, once this much time is spent.
COPY_SHARE, COPY_BURST_SECONDS = 0.01, 2.0
# The thread that has failed waits this long at most.
PATIENCE_SECONDS = 10.0
# The message gives the request to two decimals, of as little as one unit.
SAME_REQUEST = 0.01
# A program that has allocated this much since a failure has gone on with its work, even with no
# step, as in an evaluation or after cuDNN's trials. One that gives up allocates a few flags at most.
GONE_ON_BYTES = MIB


class _Observer:
    def __init__(self) -> None:
        self.last: Failure | None = None
        self.attached_in: int | None = None  # a pid
        self.clock: RunClock | None = None  # of a watch that this process hosts
        self._step = 0  # of the last failure, by that clock
        self._sent: OutOfMemory | None = None  # as standing
        self._boundary = Boundary()
        # On a full device cuDNN tries one workspace after another, and recovers. Those failures must
        # not use up the time for a tensor's, which is likelier to end the run.
        self._for_tensors, self._for_workspaces = (
            Budget(COPY_SHARE / 2, COPY_BURST_SECONDS / 2) for _ in range(2)
        )
        self._background = BackgroundThread(patience_seconds=PATIENCE_SECONDS)

    def __call__(self, number: int, requested: int, allowed: int, free: int) -> None:
        """The work is done on a thread of ours, where none of the program's modes and hooks apply."""
        if recorder.is_on() or routes.reports_upwards():
            self._run_on_own_thread(partial(self._look, number, requested, allowed, free))

    def _run_on_own_thread(self, job: Callable[[], None]) -> None:
        self._background.submit(job)
        self._background.wait()

    def _look(self, number: int, requested: int, allowed: int, free: int) -> None:
        with self._boundary:
            self.last, self._step = None, self._steps_now()
            self.last = failure = cuda_failure.read_failure(number, requested, allowed, free)
            shape = failure.requested_shape
            budget = self._for_tensors if shape and not shape.is_raw_bytes else self._for_workspaces
            if budget.is_open:
                with budget.spending():
                    complete = partial(with_segments_and_owners, failure)
                    whole = self._boundary.attempt("the GPU's holders", complete)
                self.last = failure = whole or failure
            progress = self.clock and self.clock.progress
            step = progress.step if progress and progress.counts_steps else None
            self._sent = replace(explain_failure(failure), pid=os.getpid(), step=step)
            refusals.send(DeviceRefusal(self._sent))
            self._review()
            saved_blocks.note_failure(failure)

    def _steps_now(self) -> int:
        return self.clock.now().step if self.clock else 0

    @property
    def stands(self) -> bool:
        """Whether the last failure is still the last thing that the program has tried."""
        if self.last is None or self._steps_now() != self._step:
            return False
        return not AVAILABLE or native.device_bytes_since_failure() < GONE_ON_BYTES

    def review_soon(self) -> None:
        if self._sent:
            self._background.submit(partial(self._boundary.run, self._review), key="review")

    def _review(self) -> None:
        if self._sent and not self.stands:
            self._withdraw()
        elif self._sent and AVAILABLE:
            review = partial(self._boundary.run, self._review)
            native.call_at_next_device_allocation(partial(self._run_on_own_thread, review))

    def _withdraw(self) -> None:
        sent, self._sent = self._sent, None
        if sent:
            refusals.send(DeviceRefusal(sent, stands=False))

    def withdraw(self) -> None:
        if self._sent:
            self._run_on_own_thread(partial(self._boundary.run, self._withdraw))

    def forget_in_child(self) -> None:
        self.last = self.clock = self._sent = None


_observer = _Observer()
register_at_fork(after_in_child=_observer.forget_in_child)


def begin_watch(clock: RunClock) -> None:
    """A failure from before a watch is no reason for that one's end."""
    _observer.withdraw()
    _observer.last, _observer.clock = None, clock


def withdraw() -> None:
    """The watch has ended, and not for lack of memory. Nothing sees the program go on from here."""
    _observer.withdraw()


def watch() -> None:
    """Does nothing until the program has started CUDA, which attaching an observer would do."""
    _observer.review_soon()
    if _observer.attached_in != os.getpid() and cuda_failure.is_started():
        _observer.attached_in = os.getpid()
        cuda_failure.mark_module_calls()
        cuda_failure.observe(_observer)


def has_failed_since(time: float) -> bool:
    return _observer.last is not None and _observer.last.time > time


def explain_own(raised: Raised, steps_made: int, findings: Sequence[Finding]) -> OutOfMemory | None:
    """For whatever has ended the run. None unless this process's figures put that down to a GPU."""
    failure, figure = _observer.last, raised.known_as and raised.known_as.figure
    if figure == "pool":
        return pool_failures.explain(raised, findings)
    explain = partial(_explain, raised=raised, steps_made=steps_made, findings=findings)
    if failure and is_same_request(failure.requested_bytes, raised):
        return explain(failure) if _observer.stands or not raised.is_caught else None
    if failure and _observer.stands:
        return as_fatal(explain(failure), raised)
    if figure == "free memory":
        failure = _on_a_full_device(raised)
        return as_refused_outside(explain(failure), failure, raised) if failure else None
    if figure and (number := cuda_aftermath.refusing_device(raised)) is not None:
        return explain(_measured_now(number, raised))
    return None


def _on_a_full_device(raised: Raised) -> Failure | None:
    numbers = cuda_aftermath.devices_in_use()
    measured = (_measured_now(it, raised, cuda_aftermath.whole_bytes(it)) for it in numbers)
    return next(filter(is_full, measured), None)


def _measured_now(number: int, raised: Raised, allowed: int | None = None) -> Failure:
    failure = cuda_failure.read_failure(number, raised.requested_bytes, allowed)
    return replace(failure, at=raised.at, has_unwound=True)


def _explain(
    failure: Failure, raised: Raised, steps_made: int, findings: Sequence[Finding]
) -> OutOfMemory:
    is_observed = failure is _observer.last
    if failure.owners is None:
        failure = with_segments_and_owners(replace(failure, has_unwound=True))
    if is_observed:
        _observer.last = failure  # a watch around this one will ask too
    saved_blocks.note_failure(failure)
    at = failure.at if failure.at and failure.at.file else raised.at
    # A request of unknown size was at least as large as what is free.
    least = failure.requested_bytes or room_bytes(failure)
    found = explain_failure(replace(failure, at=at, requested_bytes=least), steps_made, findings)
    found = replace(found, pid=os.getpid(), requested=failure.requested_bytes)
    if found.why == "neighbours":
        number = cuda_counters.number_of(failure.device.name)
        if idle := idle_pool(pool_failures.read_pools(), number, likely_need_bytes(failure)):
            return with_advice(found, *idle[1:])
    return found


def is_same_request(requested: int | None, raised: Raised) -> bool:
    return bool(requested and raised.requested_bytes) and math.isclose(
        requested or 0, raised.requested_bytes or 0, rel_tol=SAME_REQUEST
    )
