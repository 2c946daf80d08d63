"""The watch inside a worker or an actor: a monitor whose snapshots go to the run's collector."""

from __future__ import annotations

import _thread
import math
import os
import sys
from collections.abc import Callable

from leakwatch.analysis.roster import relabel
from leakwatch.probes import ranks, torch_loaders
from leakwatch.probes.gymnasium_workers import env_worker_index
from leakwatch.process.monitor import CALM_SHARE, Monitor
from leakwatch.process.progress import Progress
from leakwatch.process.steps import ImportedSteps
from leakwatch.report import Report
from leakwatch.support import background
from leakwatch.support.boundary import Boundary
from leakwatch.support.clock import monotonic
from leakwatch.transports import routes
from leakwatch.transports.flight_files import save_holdings
from leakwatch.transports.link import QUIET_SECONDS, Instructions, Link

# While there is a finding, whose figures move, a snapshot is sent this often.
FINDING_SECONDS = 3.0
# However many workers there are, their readings together aim at this share of a core.
ALL_WORKERS_SHARE = 0.003

_locks: dict[int, _thread.LockType] = {}  # by pid, since a forked child needs its own
_last: tuple[tuple[int, int], Monitor] | None = None


def serve(link: Link, is_wanted: Callable[[], bool]) -> None:
    """Runs until the run ends. An agent that is being replaced finishes first."""
    with _locks.setdefault(os.getpid(), background.new_lock()):
        boundary, own_steps = Boundary(), ImportedSteps()
        monitor = _monitor_for(link.instructions(), boundary)
        sent, sent_at = None, 0.0
        try:
            while (told := link.instructions()).is_open and is_wanted():
                wait = QUIET_SECONDS  # after a fault
                with boundary:
                    _follow_steps(told, monitor.progress, own_steps)
                    wait = _measure(told, monitor)
                    signature = monitor.findings_signature, monitor.peaks_signature
                    period = FINDING_SECONDS if monitor.has_findings else math.inf
                    if signature != sent or monotonic() - sent_at >= min(
                        period, link.quiet_seconds
                    ):
                        sent, sent_at = signature, monotonic()
                        link.send(_snapshot(monitor))
                monitor.sleeper.sleep(wait)
        finally:
            own_steps.restore()
            monitor.clock.pause()
            monitor.disarm()


def wake() -> None:
    """Has the agent look at once whether it is still wanted."""
    if _last:
        _last[1].sleeper.wake()


def _monitor_for(told: Instructions, boundary: Boundary) -> Monitor:
    """A callback's next call goes on with what its last one knew."""
    global _last
    if _last is None or _last[0] != (os.getpid(), told.run):
        progress = Progress(told.counts_steps)
        progress.step, progress.cycle = told.step, told.cycle
        _last = (os.getpid(), told.run), Monitor(progress, boundary, False)
    return _last[1]


def _follow_steps(told: Instructions, progress: Progress, own_steps: ImportedSteps) -> None:
    """The parent of a rank or a script may do no more than start it. Then it counts its own steps."""
    parent = getattr(sys.modules.get("multiprocessing.process"), "_parent_process", None)
    is_script = parent is None and routes.far_link is None
    progress.is_inferred = not told.counts_steps and (is_script or ranks.current() is not None)
    if progress.is_inferred:
        own_steps.count_into(progress)
    else:
        progress.step, progress.cycle, progress.work = told.step, told.cycle, told.work
        progress.counts_steps = told.counts_steps


def _measure(told: Instructions, monitor: Monitor) -> float:
    """Gives the seconds until more is due."""
    monitor.calm_share = min(CALM_SHARE, ALL_WORKERS_SHARE / max(told.workers, 1))
    monitor.set_room(told.room_bytes if told.room_bytes >= 0 else None)
    wait = monitor.tick()
    monitor.read_peak()
    if routes.far_link is None:  # an actor's lines are recorded from its start
        monitor.account_for_older()
    monitor.answer(told.request)
    size, heights = monitor.vitals.anonymous_bytes if monitor.vitals else 0, monitor.heights
    if heights.look_if_grown(size, told.look_bytes) and heights.holdings and routes.upwards:
        save_holdings(routes.upwards, heights.holdings)
    return wait


def _snapshot(monitor: Monitor) -> Report:
    rank = ranks.current()
    return relabel(monitor.report(*_role()), rank=rank and rank.number)


def _role() -> tuple[str, int | None, str | None]:
    """With its index and command, as the process shows them from inside. An adapter may know better."""
    # The program may be half way through importing that module.
    process = getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)
    name = process.name if process else "MainProcess"
    if (index := env_worker_index(name)) is not None:
        return "env worker", index, None
    return torch_loaders.own_role() or ("other", None, None if name == "MainProcess" else name)
