"""Runs cases side by side, each in a process of its own.

So a case may have its own interpreter and clock, and measures nothing that another left behind.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path

from benchmarks.suite import ROOT, CannotRun, Result

MOST_ERROR_CHARACTERS = 4000


class Crashed(Exception):
    """The case's own process failed, so there is no result to keep."""


def run_all(cases, root):
    """Yields each case as it ends, with a future that holds its result or its exception.

    A case takes `1 / at_once` of the machine, and starts when there is room for it.
    """
    waiting, running = list(reversed(cases)), {}

    def has_room_for(case):
        return sum(Fraction(1, each.at_once) for each in (case, *running.values())) <= 1

    with ThreadPoolExecutor(max((case.at_once for case in cases), default=1)) as pool:
        while waiting or running:
            while waiting and has_room_for(waiting[-1]):
                case = waiting.pop()
                running[pool.submit(run, case, root / "-".join(case.name.split()))] = case
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future


def run(case, folder):
    python, variables = _interpreter(case.environment)
    shutil.rmtree(folder, ignore_errors=True)  # or the report of an earlier run could be read
    folder.mkdir(parents=True)
    errors, answer = folder / "case.errors", folder / "case.json"
    with errors.open("wb") as stderr:
        subprocess.run(
            [python, "-m", __name__, answer],
            input=pickle.dumps(case.run),
            stderr=stderr,
            cwd=ROOT,
            env={**os.environ, **variables},
        )
    if not answer.exists():
        raise Crashed(errors.read_text(errors="replace")[-MOST_ERROR_CHARACTERS:])
    found = json.loads(answer.read_text())
    if isinstance(found, str):
        raise CannotRun(found)
    return Result(**{**found, "case": case.name, "at_once": case.at_once})


def _interpreter(environment):
    if environment is None:
        return sys.executable, {}
    python, device = ROOT / environment / "bin" / "python", ROOT / environment / "simulated-cuda"
    if not python.exists():
        raise CannotRun(f"{environment}, which --install sets up")
    path = os.pathsep.join(filter(None, (str(device), os.environ.get("LD_LIBRARY_PATH"))))
    return python, {"LD_LIBRARY_PATH": path} if device.exists() else {}


def _run_here(answer):
    try:
        found = asdict(pickle.load(sys.stdin.buffer)(answer.parent))
    except CannotRun as lacking:
        found = str(lacking)
    answer.write_text(json.dumps(found))


if __name__ == "__main__":
    _run_here(Path(sys.argv[1]))
