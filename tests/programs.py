"""Runs real programs for the tests. Every wait is generous, and none is a measure of speed."""

import contextlib
import json
import re
import textwrap
import time
from pathlib import Path

import pytest

from benchmarks import trial
from benchmarks.catalog import CASES, SCENARIOS
from benchmarks.out_of_memory import confinement, scoring
from leakwatch.support.clock import real_seconds

ROOT = Path(__file__).parent.parent
PATIENCE = 800
IMPORT_PATH = f"{SCENARIOS}:{ROOT}"
QUICK_IMPORTS = f"{ROOT}/tests/quick_imports"
# What each framework imports only because it is installed. That can double the time of its import.
OPTIONAL_IMPORTS = {
    "jax": "",
    "ray": "",
    "torch": "tensorflow",
    "stable_baselines3": "tensorflow",
    "rllib": "tensorflow",
    "lightning": "tensorflow transformers scipy matplotlib",
    "transformers": "tensorflow scipy sklearn pandas",
    "keras": "tensorflow jax scipy sklearn pandas matplotlib IPython",
    "tensorflow": "jax scipy sklearn pandas matplotlib IPython",
}


def variables_for(script, *arguments, **given):
    """A program's environment, in which the optional packages that it does not name are hidden."""
    source = Path(script).read_text() if Path(script).suffix == ".py" else ""
    named = set(re.findall(r"\w+", f"{source} {arguments} {given.values()}"))
    if "keras" in named and ("TensorBoard" in named or not named & {"jax", "torch"}):
        named.add("tensorflow")  # Keras's default back end, and what writes its events
    if "jax" in named:
        named.add("scipy")  # which it requires
    variables = {"PYTHONPATH": IMPORT_PATH, **given}
    if frameworks := named & OPTIONAL_IMPORTS.keys():
        optional = {each for name in frameworks for each in OPTIONAL_IMPORTS[name].split()}
        variables["PYTHONPATH"] = f"{variables['PYTHONPATH']}:{QUICK_IMPORTS}"
        variables.setdefault("HIDDEN_PACKAGES", " ".join(optional - named))
    return variables


def assert_right(case, folder, **environment):
    environment = variables_for(case.script, *case.arguments, **environment)
    limit = PATIENCE / real_seconds(1)
    outcome = trial.run(case, folder, limit, healthy_seconds=16, **environment)
    assert outcome.wrong == [], f"{outcome.output}\n{json.dumps(outcome.report, indent=1)[:6000]}"
    return outcome.report


def assert_explained(case, folder):
    """What is a race against the kill, which a busy machine can lose, is left to the benchmark."""
    if missing := confinement.missing(case):
        pytest.skip(f"this machine has no {missing}")
    outcome = scoring.run(case, folder / "logs", **variables_for(case.script, *case.arguments))
    wrong = set(outcome.wrong) - {"warning", "holder"}
    assert not wrong, f"{wrong}, {outcome.measured}\n{outcome.output}\n{outcome.printed}"


def with_twins(*commands):
    cases = [CASES[command] for command in commands]
    return [each for case in cases for each in (case, *[case.fixed()] * bool(case.twin))]


def name_of(case):
    return case.command


def write(source, name="program.py"):
    path = Path(name).absolute()
    path.write_text(textwrap.dedent(source))
    return path


class Program:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def until(self, condition):
        """The first report that meets the condition."""
        deadline = time.monotonic() + PATIENCE
        for report in trial.reports(self.process, self.folder):
            if condition(report):
                return report
            assert time.monotonic() < deadline, f"{self.output}\n{report}"
        raise AssertionError(f"the reports ended:\n{self.output}")

    def wait_for_output(self, text):
        deadline = time.monotonic() + PATIENCE
        while text not in self.output:
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def until_leak(self):
        return self.until(lambda report: report["verdict"] == "leak")

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.output
        assert "Exception in thread" not in self.output, self.output
        assert "Exception ignored" not in self.output, self.output
        return self


@contextlib.contextmanager
def start(source, *arguments, launcher=(), folder="logs", **environment):
    folder = Path(folder).absolute()
    script = source if isinstance(source, Path) else write(source)
    environment = variables_for(script, *arguments, **environment)
    with trial.running([*launcher, script, *arguments], folder, **environment) as process:
        yield Program(process, folder)


def run(source, *arguments, status=0, **more):
    with start(source, *arguments, **more) as program:
        return program.finish(status)
