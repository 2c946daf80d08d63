"""Runs one case as a user would, and follows its `report.json`."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from benchmarks import trial
from benchmarks.gpu import scoring
from benchmarks.gpu.cases import BRIEF_SECONDS, DEVICE_BYTES, MIB
from benchmarks.marking import leaks, output_in

TRUTH = Path(__file__).with_name("truth.py")
# A slow leak takes about 800 s to fill the device.
PATIENCE_SECONDS = 420.0


@dataclass
class Truth:
    """What torch said in a run with no watch."""

    after_steps: list[int]  # allocated bytes
    failure: dict | None  # the last one's `requested`, `used`, `reserved` and `roles`

    @property
    def per_step(self):
        settled = self.after_steps[2:]  # the first steps make the optimizer's state
        return (settled[-1] - settled[0]) / (len(settled) - 1) if len(settled) > 1 else None


@dataclass
class Outcome:
    status: int | None = None  # None if it was still running
    output: str = ""
    report: dict | None = None  # the last
    leaks_seen: list[dict] = field(default_factory=list)  # in any report
    seconds: float | None = None  # from the start of the watch to the last report
    truth: Truth | None = None
    wrong: list[str] = field(default_factory=list)


def simulated(devices):
    """The variables for so many devices, which a real GPU ignores."""
    return {"SIMULATED_CUDA_MIB": str(DEVICE_BYTES // MIB), "SIMULATED_CUDA_DEVICES": str(devices)}


def missing(case):
    """What the case needs and this machine lacks."""
    if case.framework and not importlib.util.find_spec(case.framework):
        return case.framework
    return "a second GPU" if case.devices > 1 and device_count() < case.devices else None


@cache
def device_count():
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command, env={**os.environ, **simulated(2)}))


def run(case, folder, limit=PATIENCE_SECONDS):
    """A slow leak has `limit` seconds to get its right answer. All else runs to its end."""
    folder, outcome = Path(folder).absolute(), Outcome()
    launcher = ["-m", "leakwatch", "run"] * case.under_run
    command = _command(case, launcher, limit if case.per_step else case.seconds)
    deadline = time.monotonic() + limit + PATIENCE_SECONDS
    with trial.running(command, folder, **simulated(case.devices)) as process:
        for report in trial.reports(process, folder):
            outcome.report, outcome.seconds = report, report["updated"] - report["started"]
            outcome.leaks_seen += leaks(report)
            is_answered = case.per_step and all(scoring.check_leak(case, report).values())
            if is_answered or time.monotonic() > deadline:
                break
        outcome.status = process.poll()
    outcome.output = output_in(folder)
    if case.why and case.has_roles:
        outcome.truth = run_bare(case, folder / "bare").truth
    outcome.wrong = scoring.mark(case, outcome)
    return outcome


def run_bare(case, folder):
    """With no watch: finds the truth, and marks whether the program does what its case says."""
    folder = Path(folder).absolute()
    command = _command(case, [TRUTH, case.device], min(case.seconds, 2 * BRIEF_SECONDS))
    with trial.running(
        command, folder, **simulated(case.devices), LEAKWATCH_ENABLED="0"
    ) as process:
        status = process.wait(PATIENCE_SECONDS)
    output = output_in(folder)
    told = [json.loads(line[6:]) for line in output.splitlines() if line.startswith("truth {")]
    truth = Truth(
        [each["after_step"] for each in told if "after_step" in each],
        next((each for each in reversed(told) if "roles" in each), None),
    )
    outcome = Outcome(status, output, truth=truth)
    outcome.wrong = scoring.mark_bare(case, outcome)
    return outcome


def _command(case, launcher, seconds):
    # A fast leak goes on until it fails, however slow the machine.
    seconds = PATIENCE_SECONDS if case.why else seconds
    return [*launcher, case.script, *case.arguments, "--seconds", seconds]
