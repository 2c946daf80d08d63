"""Follows a program's output, memory and report while it trains, and ends it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass, field

import psutil

from benchmarks.field import truth
from benchmarks.marking import output_in

LONGEST_START_SECONDS = 600
LONGEST_EXIT_SECONDS = 45
POLL_SECONDS = 1.0
FIXED_SECONDS = (60, 120, 180)


@dataclass
class Observed:
    launched: float  # Unix times
    began: float | None = None
    has_trained: bool = False  # for the whole of the time
    # Each sample is a Unix time, and the bytes of each process by pid.
    samples: list[tuple[float, dict[int, int]]] = field(default_factory=list)
    seen: list[dict] = field(default_factory=list)
    # By second of training, "end" at the end of the training time and "exit" after the program's.
    reports: dict[str, dict | None] = field(default_factory=dict)

    @property
    def curve(self):
        """Seconds since training began, and the bytes of the whole tree."""
        zero = self.began or self.launched
        return [(at - zero, sum(sizes.values())) for at, sizes in self.samples]


def follow(process, folder, training, seconds):
    observed, family = Observed(time.time()), set()
    try:
        while process.poll() is None:
            time.sleep(POLL_SECONDS)
            now, processes = time.time(), truth.tree(process.pid)
            family.update(processes)
            sizes = {each.pid: truth.anonymous_bytes(each.pid) for each in processes}
            observed.samples.append((now, sizes))
            report = _read_report(folder, observed)
            if observed.began is None:
                if re.search(training, output_in(folder)):
                    observed.began = now
                elif now - observed.launched > LONGEST_START_SECONDS:
                    break
                continue
            for fixed in FIXED_SECONDS:
                if now - observed.began >= fixed:
                    observed.reports.setdefault(str(fixed), report)
            if now - observed.began >= seconds:
                observed.reports["end"], observed.has_trained = report, True
                _interrupt(process)
                break
    finally:
        for orphan in family:
            with contextlib.suppress(psutil.Error):  # psutil refuses a pid that has been reused
                orphan.kill()
    observed.reports["exit"] = _read_report(folder, observed)
    return observed


def _read_report(folder, observed):
    try:
        report = json.loads((folder / "report.json").read_bytes())
    except (OSError, ValueError):
        return None
    if observed.seen[-1:] != [report]:
        observed.seen.append(report)
    return report


def _interrupt(process):
    """Ctrl-C as a terminal sends it, and once more for a program that treats the first as a hint."""
    for _ in range(2):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(LONGEST_EXIT_SECONDS)
            return
