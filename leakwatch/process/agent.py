"""The watch inside a worker: a monitor whose reports go to the main process."""

from __future__ import annotations

import _thread
import contextlib
import logging
import math
import os
import re
import sys
from collections.abc import Callable
from typing import Protocol

import psutil

from leakwatch.analysis.merge import relabel
from leakwatch.model.flight import Holdings
from leakwatch.outputs import usage_text
from leakwatch.probes import procfs, ranks, torch_loaders
from leakwatch.process.monitor import CALM_SHARE, Monitor
from leakwatch.process.progress import Progress
from leakwatch.process.steps import ImportedSteps
from leakwatch.report import Report
from leakwatch.run.flight_files import save_holdings
from leakwatch.support import background
from leakwatch.support.boundary import Boundary
from leakwatch.support.clock import monotonic
from leakwatch.support.messages import say, wait_for_messages
from leakwatch.transports import spool
from leakwatch.transports.spool import Clock

# Without news, a report is sent this often: with a finding, whose figures move, and without.
FINDING_SECONDS = 3.0
QUIET_SECONDS = 30.0
# However many workers there are, their readings together aim at this share of a core.
ALL_WORKERS_SHARE = 0.003


class Link(Protocol):
    """A worker's connection to its main process."""

    @property
    def quiet_seconds(self) -> float:
        """How often to report when there is no news."""

    def clock(self) -> Clock: ...

    def send(self, monitor: Monitor) -> None: ...

    def send_holdings(self, holdings: Holdings) -> None: ...


def _turn() -> _thread.LockType:
    """An agent that is being replaced finishes first. A forked child gets a lock of its own."""
    return _turns.setdefault(os.getpid(), background.new_lock())


_turns: dict[int, _thread.LockType] = {}
_last: tuple[tuple[int, int], Monitor] | None = None


def _monitor_for(clock: Clock, boundary: Boundary) -> Monitor:
    """A callback's next call goes on with what its last one knew."""
    global _last
    if _last is None or _last[0] != (os.getpid(), clock.run):
        progress = Progress(clock.counts_steps)
        progress.step, progress.cycle = clock.step, clock.cycle
        _last = (os.getpid(), clock.run), Monitor(progress, boundary, False)
    return _last[1]


def serve(link: Link) -> None:
    """Runs until the run ends."""
    with _turn():
        _serve(link)


def _serve(link: Link) -> None:
    boundary, clock = Boundary(), link.clock()
    monitor = _monitor_for(clock, boundary)
    progress, own_steps = monitor.progress, ImportedSteps()
    sent, sent_at = None, 0.0
    try:
        while (clock := link.clock()).is_open:
            wait = QUIET_SECONDS  # after a fault
            with boundary:
                progress.is_inferred = not clock.counts_steps and _may_train(link)
                if progress.is_inferred:
                    own_steps.count_into(progress)
                else:
                    progress.step, progress.cycle = clock.step, clock.cycle
                    progress.counts_steps = clock.counts_steps
                monitor.calm_share = min(CALM_SHARE, ALL_WORKERS_SHARE / max(clock.workers, 1))
                monitor.set_room(clock.room_bytes if clock.room_bytes >= 0 else None)
                wait = monitor.tick()
                monitor.read_peak()
                size = monitor.vitals.anonymous_bytes if monitor.vitals else 0
                if monitor.usage.look_if_grown(size, clock.look_bytes) and monitor.usage.holdings:
                    link.send_holdings(monitor.usage.holdings)
                standing = monitor.findings_signature, monitor.usage.recorded_peak_bytes
                period = min(
                    FINDING_SECONDS if monitor.has_findings else math.inf, link.quiet_seconds
                )
                if standing != sent or monotonic() - sent_at >= period:
                    sent, sent_at = standing, monotonic()
                    link.send(monitor)
            monitor.sleeper.sleep(wait)
    finally:
        own_steps.restore()
        monitor.clock.pause()
        monitor.disarm()


def _may_train(link: Link) -> bool:
    """Whether it is a rank or a script, whose parent may do no more than start it. Where the parent
    makes no step, it counts its own."""
    parent = getattr(sys.modules.get("multiprocessing.process"), "_parent_process", None)
    return ranks.current() is not None or (parent is None and isinstance(link, _SpoolLink))


class _SpoolLink:
    quiet_seconds = QUIET_SECONDS

    def __init__(self, path: str, is_wanted: Callable[[], bool]) -> None:
        self._path, self._owner, self._is_wanted = path, spool.owner_of(path), is_wanted
        self._clock = Clock()

    def clock(self) -> Clock:
        if not psutil.pid_exists(self._owner) or procfs.read_exit_status(self._owner) is not None:
            self._tell_of_death()
            return Clock(is_open=False)
        with contextlib.suppress(OSError):  # out of descriptors, which may be the very leak
            self._clock = spool.read_clock(self._path)
        return self._clock if self._is_wanted() else Clock(is_open=False)

    def send(self, monitor: Monitor) -> None:
        rank = ranks.current()
        spool.post(self._path, relabel(_report(monitor), rank=rank and rank.number))

    def send_holdings(self, holdings: Holdings) -> None:
        save_holdings(self._path, holdings)

    def _tell_of_death(self) -> None:
        """Only one worker does."""
        if not (folder := spool.claim_folder(self._path)):
            return
        from leakwatch.run.post_mortem import close_run  # which few workers need

        last, is_news = close_run(folder, procfs.read_exit_status(self._owner))
        spool.remove(self._path)
        if last and is_news and last.out_of_memory:
            say(logging.ERROR, usage_text.post_mortem(last.out_of_memory))
            wait_for_messages()


def serve_spool(path: str, is_wanted: Callable[[], bool]) -> None:
    serve(_SpoolLink(path, is_wanted))


def _report(monitor: Monitor) -> Report:
    """Under the role that the process shows from inside. An adapter may know better."""
    loader = sys.modules.get("torch.utils.data._utils.worker")
    if info := getattr(loader, "_worker_info", None):
        number = torch_loaders.data_set_number
        return monitor.report(
            "loader worker", info.id, f"data set {number}" if number > 1 else None
        )
    processes = sys.modules.get("multiprocessing.process")
    name = processes.current_process().name if processes else "MainProcess"
    if match := re.fullmatch(r"Worker<\w+>-(\d+)", name):  # gymnasium's AsyncVectorEnv
        return monitor.report("env worker", int(match[1]))
    return monitor.report("other", command=None if name == "MainProcess" else name)
