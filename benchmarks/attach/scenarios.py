"""The suite `attach`: the leak scenarios, started with no watch and attached to later."""

import os
import sys
import time
from functools import partial

from benchmarks import trial
from benchmarks.accuracy import name_of
from benchmarks.catalog import GROUPS, RUN, SCENARIOS
from benchmarks.gpu import cases as gpu_cases
from benchmarks.gpu.runs import simulated
from benchmarks.marking import answer, first_site, has_fault, leaks, output_in, place
from benchmarks.suite import Case, Figures, Result, count_right, failed, misses

# Many scenarios count their steps only through the watch that is switched off here. Without steps a
# verdict takes a minute, and twice that in a worker that is entered late.
PATIENCE_SECONDS = 150
UNWATCHED = {"LEAKWATCH_ENABLED": "0"}
# Each row's groups, and how many of them run at once.
ROWS = {
    "Python, native code and libraries": (("python", "native", "libraries"), 14),
    "tensor graphs": (("graphs",), 6),
    "env and loader workers": (("workers",), 5),
    "SB3, Keras, Lightning and Transformers": (("sb3", "trainers"), 4),
    "ranks, Ray and RLlib": (("ranks", "ray", "rllib"), 2),
}
CELL = """
import time
history = []
while True:
    history.append(bytearray(20_000))
    time.sleep(0.02)
"""


def _attached(pid, folder, is_right):
    """Follows the reports until one has the right answer."""
    outcome, began = Result(wrong=["no finding"]), time.monotonic()
    command = ["-m", "leakwatch", "attach", pid, "--seconds", PATIENCE_SECONDS]
    with trial.running(command, folder) as attached:
        for report in trial.reports(attached, folder):
            if marks := [failed(is_right(each)) for each in leaks(report)]:
                seconds = time.monotonic() - began
                outcome = Result(answer(report, f"after {seconds:.0f} s"), min(marks, key=len))
                if not outcome.wrong:
                    break
    outcome.wrong += ["a fault in leakwatch"] * has_fault(output_in(folder))
    return outcome


def _program(command, variables, is_right, after_seconds, folder):
    with trial.running(command, folder / "program", **variables, **UNWATCHED) as program:
        time.sleep(after_seconds)
        return _attached(program.pid, folder / "logs", is_right)


def _line_and_holder(scenario, finding):
    has_line = getattr(scenario, "has_line", True)
    return {
        "line": not has_line or place(first_site(finding)) in scenario.lines,
        "holder": (scenario.holder or "") in (finding["holder"] or ""),
    }


def _scenario(scenario, after_seconds, folder):
    from tests.programs import variables_for  # shortens the imports

    launcher = [each for each in scenario.launcher if each not in RUN]
    if launcher:  # a job script, which `trial.running` would give to Python
        launcher = ["-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *launcher]
    command = [*launcher, scenario.script, *scenario.arguments, "--seconds", 10**6]
    variables = variables_for(scenario.script, *scenario.arguments)
    return _program(command, variables, partial(_line_and_holder, scenario), after_seconds, folder)


def _on_gpu(scenario, after_seconds, folder):
    command = [scenario.script, *scenario.arguments, "--seconds", 10**6]
    is_right = partial(_line_and_holder, scenario)
    return _program(command, simulated(scenario.devices), is_right, after_seconds, folder)


def _notebook(after_seconds, folder):
    from jupyter_client.manager import start_new_kernel

    def is_right(finding):
        source = first_site(finding).get("source") or ""
        return {
            "line": source.startswith("history.append"),
            "holder": finding["holder"] == "history",
        }

    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    manager, client = start_new_kernel(env={**os.environ, "PATH": path}, cwd=SCENARIOS)
    try:
        client.execute(CELL)
        time.sleep(after_seconds)
        return _attached(manager.provisioner.pid, folder / "logs", is_right)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def _cells(results):
    return {"right line and holder": count_right(results), "misses": misses(results)}


def attach(after_seconds=60.0):
    """The leak scenarios, started with no watch and attached to a minute later."""
    for row, (groups, at_once) in ROWS.items():
        cases = [
            Case(name_of(it), partial(_scenario, it, after_seconds), (group,), at_once)
            for group in groups
            for it in GROUPS[group]
            if it.verdict == "leak"
        ]
        yield Figures("attach", row, cases, _cells)
    notebook = Case("notebook", partial(_notebook, after_seconds), (), 14)
    yield Figures("attach", "a notebook's kernel", [notebook], _cells)
    on_gpu = [
        Case(name, partial(_on_gpu, it, after_seconds), ("gpu",), 6, gpu_cases.ENVIRONMENT)
        for name, it in gpu_cases.CASES.items()
        if it.per_step
    ]
    yield Figures("attach", "the simulated GPU", on_gpu, _cells)
