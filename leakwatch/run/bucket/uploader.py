"""The uploader: a process that copies a staging area to its buckets, and outlives the runs in it.

It has no console. What it has to say, a client prints.
"""

from __future__ import annotations

import fcntl
import logging
import os
import signal
import tempfile
import time
from pathlib import Path

from leakwatch.outputs.phrases import plain
from leakwatch.outputs.report_file import REPORT, read_report
from leakwatch.probes import liveness
from leakwatch.run.bucket.mirror import Mirror
from leakwatch.run.bucket.reading import read_run, uploaded_runs
from leakwatch.run.post_mortem import close_run, news_of_earlier_run
from leakwatch.support.clock import monotonic, real_seconds
from leakwatch.transports import spool
from leakwatch.transports.bucket.files import reason_of
from leakwatch.transports.bucket.staging import Staging

# It looks for changes this often, as long as that takes no more than this share of a core.
# After an upload it looks again at once, since memory may be rising fast.
LOOK_SECONDS, LOOK_SHARE = 0.1, 0.005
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
                time.sleep(min(max(LOOK_SECONDS, look_seconds / LOOK_SHARE), 10 * LOOK_SECONDS))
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
        while self._failing:
            if monotonic() > deadline or signal.SIGTERM in signal.sigpending():
                return  # the files stay where the user was told that they are
            time.sleep(real_seconds(RETRY_SECONDS))
            self._update(is_wanted=True)
        spool.remove(str(self._area.path))  # with the link that leads to it

    def _update(self, is_wanted: bool) -> bool:
        """Whether anything was uploaded."""
        for folder in self._area.folders() - self._mirrors.keys():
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
                del self._earlier_run_due[folder]
                if not self._tell_of_earlier_run(self._mirrors[folder]) and not due:
                    self._earlier_run_due[folder] = monotonic() + liveness.SILENT_SECONDS

    def _tell_of_earlier_run(self, mirror: Mirror) -> bool:
        """Says why the run before this one died. False if that run seems to be still going."""
        files, own = mirror.files, mirror.destination.subfolder
        try:
            with tempfile.TemporaryDirectory(dir=self._area.path) as scratch:
                for run in [each for each in uploaded_runs(files) if each < own][-1:]:
                    last = read_run(files, run, Path(scratch))
                    if last.state == "killed" and not read_report(Path(scratch)).has_ended:
                        self._area.post(*news_of_earlier_run(str(files.bucket / run), last))
                        files.write(f"{run}/{REPORT}", last.to_json().encode())
                    return last.has_ended
        except Exception:  # noqa: BLE001 - it may have left no report, or may not be ours to read
            return False
        return True


def _says_running(folder: Path) -> bool:
    return (folder / REPORT).exists() and not read_report(folder).has_ended
