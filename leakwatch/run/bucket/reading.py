"""Finds a run in a bucket, and reads it as if it were on a disk that all its hosts share."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from leakwatch.analysis.job import in_job_order, ranks_in
from leakwatch.analysis.merge import merge
from leakwatch.outputs.blocks_file import BLOCKS
from leakwatch.outputs.history import HISTORY
from leakwatch.outputs.report_file import REPORT, NotAReport, parse_report, read_report
from leakwatch.probes import liveness
from leakwatch.report import Report
from leakwatch.run.post_mortem import as_it_stands
from leakwatch.run.subfolders import ALL_RANKS, PROGRAM, RANK
from leakwatch.support import units
from leakwatch.support.buckets import Bucket
from leakwatch.support.clock import timestamp
from leakwatch.transports.bucket_files import BucketFiles
from leakwatch.transports.flight_files import FLIGHT_FOLDER
from leakwatch.transports.staging import RUN_PREFIX

MOST_DEPTH = 3
# Each listing is a request, and a bucket may hold a data set of a million folders.
MOST_LISTINGS = 200
# A live run is heard of twice in this time.
OVERDUE_SECONDS = 25.0

_UPLOADED = re.compile(rf"{RUN_PREFIX}\d{{8}}-\d{{6}}-[0-9a-f]{{6}}")
_FLIGHT_FILE = re.compile(r"[\w.]+\.(?:flight|record|holdings)")


def is_run_file(name: str) -> bool:
    """Whether a report may need this file. Locks are not among them: they hold only on one host."""
    folder, _, file = name.rpartition("/")
    if posixpath.basename(folder) == FLIGHT_FOLDER:
        return bool(_FLIGHT_FILE.fullmatch(file))
    return file in (REPORT, HISTORY, BLOCKS)


def uploaded_runs(files: BucketFiles, folder: str = "") -> list[str]:
    """The subfolders that uploaders have made, the oldest first."""
    return _uploaded(folder, files.list(folder).folders)


def _uploaded(folder: str, names: list[str]) -> list[str]:
    return [posixpath.join(folder, name) for name in names if _UPLOADED.fullmatch(name)]


def find_in_bucket(bucket: Bucket) -> tuple[BucketFiles, str | None]:
    """The files around the run that the URL means, and that run's folder among them."""
    bucket = Bucket(bucket.url.removesuffix(f"/{REPORT}"))
    parent, _, name = bucket.url.rpartition("/")
    if _UPLOADED.fullmatch(name):  # the job's other hosts are beside it
        files = BucketFiles(Bucket(parent))
        return files, name if REPORT in files.list(name).files else None
    files = BucketFiles(bucket)
    return files, _latest_run(files)


def _latest_run(files: BucketFiles) -> str | None:
    """The folder of the latest run in or under the URL."""
    level, listings = [""], 0
    for _ in range(MOST_DEPTH + 1):
        if (listings := listings + len(level)) > MOST_LISTINGS:
            raise ValueError("it has too many folders to search: name the run's own")
        found: dict[str, Report] = {}
        below = []
        for folder in level:
            names, subfolders = files.list(folder)
            found |= dict(_latest_in(files, folder, names, subfolders))
            below += [posixpath.join(folder, name) for name in subfolders]
        if found:
            return max(found, key=lambda folder: found[folder].updated or 0)
        level = below
    return None


def _latest_in(
    files: BucketFiles, folder: str, names: set[str], subfolders: list[str]
) -> Iterator[tuple[str, Report]]:
    """A report with no history beside it is only the copy of an uploaded one."""
    uploaded = _uploaded(folder, subfolders)
    for run in reversed(uploaded):
        if report := _stored_report(files, run):
            yield run, report
            break
    is_whole_run = REPORT in names and (HISTORY in names or not uploaded)
    if is_whole_run and (report := _stored_report(files, folder)):
        yield folder, report


def _stored_report(files: BucketFiles, folder: str) -> Report | None:
    """None if there is none yet, or the file is not ours."""
    name = posixpath.join(folder, REPORT)
    try:
        data = files.read(name)
    except FileNotFoundError:
        return None
    with contextlib.suppress(NotAReport):
        return parse_report(data, str(files.bucket / name))
    return None


def read_run(files: BucketFiles, run: str, folder: Path) -> Report:
    """Downloads the run into the empty `folder`, and brings its report up to date."""

    def of_host(name: str) -> Report:
        place = folder / "hosts" / posixpath.basename(name)
        _download(files, name, place)
        return as_it_stands(place, read_report(place))

    _download(files, run, folder)
    stored = read_report(folder)
    whole = with_other_hosts(files, run, as_it_stands(folder, stored), of_host)
    return whole if stored.has_ended else replace(whole, notes=(*whole.notes, *_doubts(whole)))


def _download(files: BucketFiles, run: str, folder: Path) -> None:
    def fetch(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # a live run has just removed it
            files.download(posixpath.join(run, name), folder / name)

    wanted: list[str] = []
    waiting = deque([""])
    while waiting:
        part = waiting.popleft()
        names, subfolders = files.list(posixpath.join(run, part))
        wanted += filter(is_run_file, (posixpath.join(part, name) for name in names))
        waiting += (
            posixpath.join(part, name)
            for name in subfolders
            if (name == FLIGHT_FOLDER and FLIGHT_FOLDER not in part)
            or (not part and name.startswith((RANK, PROGRAM, ALL_RANKS)))
        )
    files.for_each(fetch, wanted)


def with_other_hosts(
    files: BucketFiles, run: str, own: Report, read: Callable[[str], Report] | None = None
) -> Report:
    """Each host of a job uploads to a subfolder of its own. They lie next to each other, ran at
    the same time, and have no rank in common. `read` gives one's report in place of the stored one."""
    ranks, parts = ranks_in(own), [own]
    is_uploaded = _UPLOADED.fullmatch(posixpath.basename(run))
    runs = uploaded_runs(files, posixpath.dirname(run)) if ranks and is_uploaded else []
    for neighbours in [it for it in runs[::-1] if it < run], [it for it in runs if it > run]:
        for name in neighbours:
            if part := _stored_report(files, name):
                if not (theirs := ranks_in(part)) or theirs & ranks or not _overlap(own, part):
                    break
                parts.append(read(name) if read else part)
                ranks |= theirs
    return merge(in_job_order(parts)) if parts[1:] else own


def _overlap(one: Report, other: Report) -> bool:
    """A run that has not ended may have lived on after its last report."""
    start = max(one.started or 0, other.started or 0)
    return all(
        start <= (it.updated or 0) + OVERDUE_SECONDS * (it.state != "finished")
        for it in (one, other)
    )


def _doubts(report: Report) -> list[str]:
    """From a bucket, a run that has died cannot be told from one that is cut off."""
    age = timestamp() - (report.updated or 0)
    is_unseen = liveness.exists(report.processes[0].identity) is None
    if is_unseen and report.state == "killed":
        return ["It is taken as killed because nothing more of it has reached the bucket."]
    if is_unseen and not report.has_ended and age > OVERDUE_SECONDS:
        return [
            f"Its last report is {units.duration(age)} old. If it was killed, the post-mortem is "
            "given once that is a minute."
        ]
    return []
