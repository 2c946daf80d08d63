"""Runs a case's program once: bare, watched, or under a peer."""

import contextlib
import os
import re
import time
from dataclasses import dataclass, field

from benchmarks import trial
from benchmarks.field import truth
from benchmarks.marking import MIB, output_in
from benchmarks.suite import CannotRun
from benchmarks.wild.releases import Release

NO_KNOWN_LEAKS_VARIABLE = "_LEAKWATCH_NO_KNOWN_LEAKS"
POLL_SECONDS = 0.5
# Far under the slowest of these leaks, and over what a mended program drifts by.
RISING_BYTES_PER_SECOND = 2 * MIB / 60
_PROGRESS = re.compile(r"pace: step (\d+) at ([\d.]+)")


class RunFailed(Exception):
    """The program did not run for its time, so there is nothing to score."""


@dataclass
class Run:
    output: str = ""
    curve: list[tuple[float, int]] = field(default_factory=list)  # Unix times, the tree's bytes
    reports: list[dict] = field(default_factory=list)  # the last is the final one

    @property
    def progress(self):
        """Pairs of a Unix time and the step."""
        return [(float(at), int(step)) for step, at in _PROGRESS.findall(self.output)]

    @property
    def steps_per_second(self):
        """Over the last two thirds, like the memory's rate."""
        progress = self.progress
        (start, first), (end, last) = progress[len(progress) // 3], progress[-1]
        return (last - first) / (end - start) if end > start else 0.0

    @property
    def bytes_per_second(self):
        began, ended = self.progress[0][0], self.progress[-1][0]
        curve = [(at - began, size) for at, size in self.curve]
        return truth.floor_bytes_per_second(curve, ended - began) or 0.0

    @property
    def bytes_per_step(self):
        pace = self.steps_per_second
        return self.bytes_per_second / pace if pace else 0.0

    @property
    def kept_rising(self):
        """Whether the kernel's figure rose, and had not stopped or fallen back by the end."""
        began, ended = self.progress[0][0], self.progress[-1][0]
        width = (ended - began) / 6
        earlier, last = (
            min((size for at, size in self.curve if end - width < at <= end), default=0)
            for end in (ended - width, ended)
        )
        return min(self.bytes_per_second, (last - earlier) / width) > RISING_BYTES_PER_SECOND

    def measure(self, process):
        size = sum(truth.anonymous_bytes(each.pid) for each in truth.tree(process.pid))
        self.curve.append((time.time(), size))


def bare(case, folder, is_fixed=False, branch=None):
    arguments = ("--advised", branch) if branch else ()
    with _started(case, folder, is_fixed, (), arguments) as (process, run, deadline):
        while process.poll() is None and time.time() < deadline:
            run.measure(process)
            time.sleep(POLL_SECONDS)
    return run


def watched(case, folder, is_fixed, leakwatch=None, known_leaks=False):
    """`leakwatch` is a folder that holds another copy of the package."""
    launcher = ("-m", "leakwatch", "run") if case.is_launched else ()
    arguments = () if case.is_launched else ("--tool", "leakwatch")
    variables = {} if known_leaks else {NO_KNOWN_LEAKS_VARIABLE: "1"}
    started = _started(case, folder, is_fixed, launcher, arguments, leakwatch, **variables)
    with started as (process, run, deadline):
        for report in trial.reports(process, folder):
            if run.reports[-1:] != [report]:
                run.reports.append(report)
            if not run.curve or time.time() - run.curve[-1][0] >= POLL_SECONDS:
                run.measure(process)
            if time.time() > deadline:
                break
    if not run.reports:
        raise RunFailed(f"{folder.name}: no report")
    return run


def under_peer(case, folder, tool):
    """Returns the file with the tool's records."""
    capture = folder / "capture"
    variables = {"PYTHONMALLOC": "malloc"} if tool == "memray" else {}
    arguments = ("--tool", tool, "--capture", capture)
    with _started(case, folder, False, (), arguments, **variables) as (process, _, deadline):
        while process.poll() is None and time.time() < deadline:
            time.sleep(POLL_SECONDS)
    return capture


@contextlib.contextmanager
def _started(case, folder, is_fixed, launcher=(), arguments=(), leakwatch=None, **variables):
    release = Release.of(case, is_fixed)
    if not release.is_installed:
        raise CannotRun(f"{case.package} {release.version}, which --install sets up")
    workaround = ["--fixed"] if is_fixed and case.fixed is None else []
    command = [*launcher, case.script, "--seconds", case.seconds, *workaround, *arguments]
    path = os.pathsep.join(str(each) for each in (release.folder, leakwatch) if each)
    run, deadline = Run(), time.time() + case.seconds + trial.LONGEST_START_SECONDS
    with trial.running(command, folder, cwd=folder, PYTHONPATH=path, **variables) as process:
        yield process, run, deadline
    run.output = output_in(folder)
    if "pace: the time is up" not in run.output or process.returncode:
        last_line = run.output.strip().rpartition("\n")[2]
        raise RunFailed(f"{folder.name}: status {process.returncode}, after {last_line!r}")
