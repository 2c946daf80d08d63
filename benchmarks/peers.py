"""Scores tracemalloc, memray and objgraph on the scenarios that leak in the main process.

Each is started at the first step and read at the deadline that leakwatch has. It is scored generously: it is told that
there is a leak, and its largest growth is read at the innermost line of the scenario's own.
"""

import collections
import itertools
import json
import os
import runpy
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import trial
from benchmarks.accuracy import deadline
from benchmarks.catalog import GROUPS, SCENARIOS
from benchmarks.suite import Case, Figures, Result

AT_ONCE = 8


def _top_line(growths):
    """From pairs of a stack, innermost first, and its bytes."""
    totals = collections.Counter()
    for stack, amount in growths:
        own = [(Path(file).name, line) for file, line in stack if Path(file).parent == SCENARIOS]
        totals[(own or [None])[0]] += amount
    return next((line for line, _ in totals.most_common(1)), None)


def with_tracemalloc():
    tracemalloc.start(25)
    before = tracemalloc.take_snapshot()
    yield
    diffs = tracemalloc.take_snapshot().compare_to(before, "traceback")
    yield _top_line(
        ([(f.filename, f.lineno) for f in reversed(d.traceback)], d.size_diff) for d in diffs
    )


def with_memray():
    import memray

    capture = Path(os.environ["LEAKWATCH_LOG_DIR"], "capture")
    aggregated = memray.FileFormat.AGGREGATED_ALLOCATIONS
    tracker = memray.Tracker(capture, file_format=aggregated)  # run with PYTHONMALLOC=malloc
    # memray leaves out the frames above the call that starts it, so another thread does that.
    with ThreadPoolExecutor(1) as starter:
        starter.submit(tracker.__enter__).result()
        yield
        starter.submit(tracker.__exit__, None, None, None).result()
    leaks = memray.FileReader(capture).get_leaked_allocation_records()
    yield _top_line(([(file, line) for _, file, line in r.stack_trace()], r.size) for r in leaks)


def with_objgraph():
    """It gives no line, so it is scored on the names along its chain of references."""
    import objgraph

    objgraph.growth()
    yield
    names = []
    for kind, _, _ in objgraph.growth(limit=1):
        newest = objgraph.by_type(kind)[-1]
        chain = objgraph.find_backref_chain(newest, objgraph.is_proper_module)
        names = [objgraph._edge_label(a, b) for a, b in itertools.pairwise(chain)]
    yield " ".join(names)


TOOLS = {"tracemalloc": with_tracemalloc, "memray": with_memray, "objgraph": with_objgraph}


def inside(tool, seconds, script, *arguments):
    sys.path.insert(0, str(SCENARIOS))
    sys.argv = [script, *arguments, "--seconds", seconds]
    import loop

    stages, is_up, begun = TOOLS[tool](), loop.time_is_up, []

    def time_is_up():
        if not begun:
            begun.append(next(stages))
        if is_up():
            Path(os.environ["LEAKWATCH_LOG_DIR"], "answer").write_text(json.dumps(next(stages)))
            os._exit(0)

    loop.time_is_up = time_is_up
    runpy.run_path(script, run_name="__main__")


def _attempt(tool, scenario, folder):
    """A peer's miss is a figure, and no failure of the benchmark."""
    variables = {"PYTHONMALLOC": "malloc"} if tool == "memray" else {}
    command = ["-m", __name__, tool, deadline(scenario), scenario.script, *scenario.arguments]
    with trial.running(command, folder, LEAKWATCH_ENABLED="0", **variables) as process:
        process.wait()
    answer = json.loads(Path(folder, "answer").read_text())
    if tool == "objgraph":
        has_found = scenario.holder.split(" ")[0].split(".")[-1].split("[")[0] in answer
    else:
        has_found = tuple(answer or ()) in scenario.lines
    return Result("found" if has_found else "missed")


def _cells(what, results):
    missed = [f"`{each.case.partition(' ')[2]}`" for each in results if each.said == "missed"]
    right = f"the {what} in {len(results) - len(missed)} of {len(results)}"
    return {"right": right, "misses": ", ".join(missed)}


def peers(groups=("python", "graphs", "native", "sb3")):
    """tracemalloc, memray and objgraph, on the scenarios that leak in the main process."""
    if unknown := set(groups) - GROUPS.keys():
        raise SystemExit(f"there is no group {', '.join(unknown)}: choose from {', '.join(GROUPS)}")
    for tool in TOOLS:
        what = "holder" if tool == "objgraph" else "line"
        cases = [
            Case(f"{tool} {each.command}", partial(_attempt, tool, each), (group,), AT_ONCE)
            for group in groups
            for each in GROUPS[group]
            if each.verdict == "leak" and (each.holder if what == "holder" else each.has_line)
        ]
        yield Figures("peers", tool, cases, partial(_cells, what))


if __name__ == "__main__":
    inside(*sys.argv[1:])
