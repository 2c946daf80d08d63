"""A watch that does its most intrusive work many times a second, whatever the program does."""

import contextlib
import itertools
import time
import traceback
from types import SimpleNamespace
from unittest import mock

from leakwatch import LeakWatch
from leakwatch.probes import _native as native
from leakwatch.probes import recorder
from leakwatch.probes.census import Census
from leakwatch.probes.tracemalloc_tracer import TracemallocTracer
from leakwatch.process.heights import LargestHolders
from leakwatch.process.inspector import inspect
from leakwatch.process.monitor import Monitor
from leakwatch.support.boundary import Boundary

LEAST_REST_SECONDS, LONGEST_START_SECONDS = 0.02, 60.0
# Rounds between two starts of tracemalloc, and between two starts of the sampler.
SNAPSHOT_ROUNDS, TRACE_ROUNDS = 5, 23
# So often the copy is the one that is made near a limit, with this much room.
SEARCH_ROUNDS, SEARCH_BYTES = 3, 2**28


@contextlib.contextmanager
def forced_watch(is_running=False):
    """Starts a watch, unless one `is_running` under `leakwatch run`, and waits for its first copy.

    Gives an object whose `copies` counts the copies of the heap, each with its later look, whose
    `faults` are those of the watch itself, and whose `extension` is the file of the C in use.
    """
    counts = SimpleNamespace(copies=0, faults=[], extension=native.__file__)
    snapshots, rounds = TracemallocTracer(), itertools.count(1)
    tick, pause = Monitor.tick, Monitor.pause

    def forced_tick(monitor):
        began, number = time.thread_time(), next(rounds)
        snapshots.disarm()
        if number % TRACE_ROUNDS == 0:
            monitor.disarm()
        monitor._host.schedule.trace_began, monitor._host._next_review = 0.0, float("inf")
        monitor._next_reading = 0.0
        tick(monitor)
        tracer = monitor._tracer
        lines = {source.line for source in tracer.by_source(tracer.capture())}
        if number % SEARCH_ROUNDS or not (record := recorder.record_now()):
            inspect(tracer, lines, also_others=True).look(conclusive=True)
        else:
            LargestHolders(record, SEARCH_BYTES).holdings(record)
        Census().take()
        counts.copies += 1
        if number % SNAPSHOT_ROUNDS == 0:
            snapshots.arm()
        # The program gets at least half of the time, or its own time limits would fail it.
        return max(LEAST_REST_SECONDS, time.thread_time() - began)

    def last_pause(monitor, keep_trace):
        snapshots.disarm()
        pause(monitor, keep_trace)

    def note_fault(boundary, reason, error):
        # A test that calls `gc.get_objects()` breaks any tuple that another thread is building.
        if "tupleobject.c" not in reason:
            counts.faults.append("".join(traceback.format_exception(error)))

    with (
        mock.patch.multiple(Monitor, tick=forced_tick, pause=last_pause),
        mock.patch.object(Boundary, "_warn", note_fault),
        contextlib.nullcontext() if is_running else LeakWatch(),
    ):
        deadline = time.monotonic() + LONGEST_START_SECONDS
        while not (counts.copies or counts.faults) and time.monotonic() < deadline:
            time.sleep(0.01)
        if not counts.copies:
            raise SystemExit("\n".join(["The watch has made no copy of the heap.", *counts.faults]))
        yield counts
