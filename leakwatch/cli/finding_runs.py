"""Finds the run that a user means, in a folder or a bucket."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from leakwatch.cli.common import Failure
from leakwatch.outputs.history import HISTORY
from leakwatch.outputs.report_file import REPORT, is_foreign, read_report
from leakwatch.probes import procfs
from leakwatch.report import Report
from leakwatch.run.post_mortem import as_it_stands
from leakwatch.settings import place_named
from leakwatch.support.buckets import Bucket
from leakwatch.support.masking.errors import reason_of
from leakwatch.transports.spool import published_folder
from leakwatch.transports.staging import RUN_PREFIX

MOST_DEPTH = 3


class StoredRun(NamedTuple):
    name: str  # its folder or its URL, to be shown
    report: Report
    folder: Path  # for a run in a bucket, a temporary copy
    is_copy: bool = False


@contextlib.contextmanager
def stored_run(given: str) -> Iterator[StoredRun]:
    """The latest run in or under a folder or a URL, as it stands now."""
    with contextlib.ExitStack() as cleanup:
        try:
            place = place_named("the run", given)
            if isinstance(place, Bucket):
                copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="leakwatch-")))
                found = _from_bucket(place, copy)
            else:
                folder = find_run(place)
                found = StoredRun(str(folder), as_it_stands(folder, read_report(folder)), folder)
        except (OSError, ValueError, ModuleNotFoundError) as error:
            raise Failure(str(error)) from None
        yield found


def _from_bucket(bucket: Bucket, copy: Path) -> StoredRun:
    from leakwatch.run.bucket.reading import find_in_bucket, read_run  # it needs fsspec

    try:
        files, run = find_in_bucket(bucket)
        if run is not None:
            return StoredRun(str(files.bucket / run), read_run(files, run, copy), copy, True)
    except Exception as error:  # noqa: BLE001 - each file system has errors of its own
        raise Failure(f"cannot read {bucket}: {reason_of(error)}") from None
    raise Failure(f"there is no run in {bucket}: it holds no {REPORT} of leakwatch's")


def find_run(folder: Path) -> Path:
    """The latest run in or under a folder."""
    if folder.name == REPORT and folder.is_file():
        return folder.parent
    if not folder.is_dir():
        raise Failure(f"there is no folder {folder}")
    strangers: list[Path] = []
    for depth in range(MOST_DEPTH + 1):
        reports = list(folder.glob("*/" * depth + REPORT))
        if ours := [path for path in reports if not is_foreign(path.parent)]:
            return _original_of(max(ours, key=lambda path: path.stat().st_mtime).parent)
        strangers += reports
    if strangers:  # reading it will say what is wrong with it
        return strangers[0].parent
    raise Failure(f"there is no run in {folder}: it holds no {REPORT}")


def _original_of(folder: Path) -> Path:
    """In a bucket that is mounted or was downloaded, the report at the top is only a copy. A killed
    run's post-mortem needs the files in the run's own subfolder."""
    with contextlib.suppress(OSError, ValueError):
        if not (folder / HISTORY).exists() and not (copy := read_report(folder)).has_ended:
            for each in sorted(folder.glob(f"{RUN_PREFIX}*/{REPORT}"), reverse=True):
                if read_report(each.parent).started == copy.started:
                    return each.parent
    return folder


def folder_of_process(pid: int) -> Path | None:
    """That of the nearest watch in or above this process or, for a launcher, of one below it."""
    with contextlib.suppress(psutil.Error, OverflowError):
        process = psutil.Process(pid)
        below = (each.pid for each in process.children(recursive=True))
        folders = map(published_folder, (pid, *procfs.ancestors(pid), *below))
        return next((it for it in folders if it and (it / REPORT).exists()), None)
    return None
