"""The uploader: a process that copies a staging area to its buckets, and outlives the runs in it.
If one of them dies, it writes the post-mortem, and sends that to the bucket and the trackers.

It has no console. What it has to say, a client prints.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import math
import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

from leakwatch.outputs.phrases import plain
from leakwatch.outputs.report_file import read_report
from leakwatch.probes import liveness
from leakwatch.run.last_diagnosis import send_last_diagnosis
from leakwatch.run.post_mortem import close_run
from leakwatch.support.clock import monotonic, real_seconds
from leakwatch.support.masking.errors import reason_of
from leakwatch.transports import spool
from leakwatch.transports.staging import Staging, Tracked

if TYPE_CHECKING:
    from leakwatch.run.bucket.mirror import Mirror

# It looks for changes this often, as long as that takes no more than this share of a core.
# After an upload it looks again at once, since memory may be rising fast.
LOOK_SECONDS, LOOK_SHARE, LONGEST_LOOK_SECONDS = 0.1, 0.005, 1.0
RETRY_SECONDS = 2.0
# After the last run has ended, it waits this long for a bucket that is down.
LINGER_SECONDS = 600.0
# A dead run's workers get this long to write its post-mortem, since they also print it.
WORKERS_SECONDS = 3.0


def main(path: str) -> None:
    try:
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:  # another rank's uploader was quicker
        return
    area = Staging(Path(path))
    spool.declare_independent(path)  # a container's first process adopts it, and may be watched
    try:
        Uploader(area).run()
    except Exception as error:
        area.post(logging.WARNING, plain(f"leakwatch: uploads have stopped: {reason_of(error)}"))
        raise
    os._exit(0)  # a bucket's library may still be retrying


class Uploader:
    def __init__(self, area: Staging) -> None:
        self._area = area
        self._mirrors: dict[Path, Mirror] = {}
        self._earlier_run_due: dict[Path, float] = {}
        self._failing = False
        self._told: set[type] = set()

    def run(self) -> None:
        while not self._area.close_if_unused():
            began, requests = time.thread_time(), self._area.requests()
            has_uploaded = self._update(is_wanted=bool(requests))
            look_seconds = time.thread_time() - began
            if self._failing:
                time.sleep(real_seconds(RETRY_SECONDS))
                continue
            for each in requests:
                each.unlink()
            if not has_uploaded:
                self._look_at_earlier_runs()
                wait = max(LOOK_SECONDS, look_seconds / LOOK_SHARE) if self._mirrors else math.inf
                time.sleep(min(wait, LONGEST_LOOK_SECONDS))
        self._finish()

    def _finish(self) -> None:
        """Uploads before the post-mortem too, since the whole container may be about to end."""
        self._update(is_wanted=True)
        if dead := list(filter(_says_running, self._mirrors)):
            time.sleep(real_seconds(WORKERS_SECONDS))
        for folder in dead:
            close_run(folder)
        deadline = monotonic() + LINGER_SECONDS
        self._update(is_wanted=True)
        for run in self._area.tracked():
            _close_and_send(run)
        while self._failing:
            if monotonic() > deadline or signal.SIGTERM in signal.sigpending():
                return  # the files stay where the user was told that they are
            time.sleep(real_seconds(RETRY_SECONDS))
            self._update(is_wanted=True)
        spool.remove(str(self._area.path))  # with the link that leads to it

    def _update(self, is_wanted: bool) -> bool:
        """Whether anything was uploaded."""
        for folder in self._area.folders() - self._mirrors.keys():
            from leakwatch.run.bucket.mirror import Mirror  # only a bucket needs fsspec

            self._mirrors[folder] = Mirror(folder, self._area.destination(folder))
            self._earlier_run_due[folder] = 0.0
        self._failing, has_uploaded = False, False
        for mirror in self._mirrors.values():
            try:
                has_uploaded |= mirror.update(is_wanted)
            except Exception as error:  # noqa: BLE001 - each file system has errors of its own
                self._failing = True
                self._warn(mirror, error)
        return has_uploaded

    def _warn(self, mirror: Mirror, error: Exception) -> None:
        """Once for each kind of failure, so that a bucket that comes and goes is not noisy."""
        if type(error) not in self._told:
            self._told.add(type(error))
            warning = (
                f"leakwatch: cannot write to {mirror.destination.bucket} ({reason_of(error)}). "
                f"It will keep trying, and meanwhile the files are in {mirror.folder}"
            )
            self._area.post(logging.WARNING, plain(warning))

    def _look_at_earlier_runs(self) -> None:
        """A pod is restarted sooner than its silence shows that it died, so there is a second look."""
        for folder, due in list(self._earlier_run_due.items()):
            if monotonic() >= due:
                from leakwatch.run.bucket.earlier_run import tell_of_run_before

                mirror = self._mirrors[folder]
                del self._earlier_run_due[folder]
                if not due:
                    self._earlier_run_due[folder] = monotonic() + liveness.SILENT_SECONDS
                # That run may have left no report, or may not be ours to read.
                with contextlib.suppress(Exception):
                    if tell_of_run_before(mirror.destination.subfolder, mirror.files, self._area):
                        self._earlier_run_due.pop(folder, None)


def _says_running(folder: Path, identity: str | None = None) -> bool:
    """With an `identity`, only if that process is a part of it: a new run may have the folder."""
    with contextlib.suppress(OSError, ValueError):
        last = read_report(folder)
        return not last.has_ended and identity in (None, *(it.identity for it in last.processes))
    return False


def _close_and_send(run: Tracked) -> None:
    """A job has ended only once its other ranks have."""
    folder, deadline = Path(run.folder), monotonic() + 2 * liveness.SILENT_SECONDS
    while _says_running(folder, run.identity) and monotonic() < deadline:
        time.sleep(real_seconds(WORKERS_SECONDS))
        if _says_running(folder, run.identity):
            close_run(folder)
    send_last_diagnosis(folder, run.send_to)
