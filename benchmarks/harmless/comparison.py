"""Runs one suite bare and in each watched way, and compares the results one by one."""

import difflib
import json
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import trial
from benchmarks.harmless import plan, settings
from benchmarks.harmless.program import BARE, COMMAND, COPIES, EXTENSION
from benchmarks.harmless.runners import ROUNDS, TOO_SLOW
from benchmarks.stress import hangs, locked_library
from leakwatch.support.boundary import RAISE_VARIABLE

# For one test. Some of NumPy's and CPython's take minutes on a busy machine.
HANG_SECONDS = 600
PROCESS = "the process"
MOST_CHANGES_SHOWN = 5
VARIABLES = {
    "PYTHONHASHSEED": "0",
    "GREENLET_SKIP_LEAKCHECKS": "1",  # they count every object of the process, ours too
    "GEVENTTEST_USE_RESOURCES": "-network",
    "TRAVIS": "1",  # gevent's tests then allow for a busy machine
    RAISE_VARIABLE: "",  # as for a user, the watch goes on after a fault
}


def run(suite, way, builds_folder, rounds=0, hang_seconds=HANG_SECONDS):
    """Each test's outcome and detail, and the process's own."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        results, logs = Path(folder, "results"), Path(folder, "logs")
        results.touch()
        locked_library.build(folder)
        arguments = [
            "-m",
            "benchmarks.harmless.program",
            way,
            suite.kind,
            suite.name,
            rounds,
            results,
        ]
        if way == COMMAND:
            arguments = ["-m", "leakwatch", "run", *arguments]
        arguments = settings.python_arguments(suite.setting, arguments)
        variables = VARIABLES | settings.variables(suite.setting, builds_folder)
        with trial.running(arguments, logs, cwd=folder, **variables) as process:
            end = hangs.wait_for_end(process, results, hang_seconds)
        output = (logs / "output").read_text(errors="replace")
        outcomes = {}
        for test, outcome, detail in map(json.loads, results.read_text().splitlines()):
            if outcomes.get(test, ("passed",))[0] == "passed":  # in every round so far
                outcomes[test] = outcome, detail
        return {**outcomes, PROCESS: (end, output[-8000:])}


def is_evidence(bare_outcome, watched_outcome):
    """A test says nothing about the watch if it fails without one, or only ran out of time."""
    return bare_outcome != "failed" and TOO_SLOW not in (bare_outcome, watched_outcome)


def compare(bare, watched):
    """The tests whose outcomes differ, each with its explanation."""
    for test in bare | watched:
        before, after = (each.get(test, ("not run", "")) for each in (bare, watched))
        if before[0] == after[0] or not is_evidence(before[0], after[0]):
            continue
        if isinstance(before[0], list) and isinstance(after[0], list):
            yield test, "\n".join(difflib.unified_diff(before[0], after[0], lineterm="", n=1))
        else:
            yield test, f"bare: {before[0]!s:.200}; watched: {after[0]}\n{after[1]}"


def check(suite, builds_folder, hang_seconds=HANG_SECONDS):
    bare = run(suite, BARE, builds_folder, hang_seconds=hang_seconds)
    end, output = bare[PROCESS]
    if end != "status 0":
        print(f"{suite}: NOT COMPARED, as it ends with {end} even bare\n{output}", flush=True)
        return Counter(broken=1)
    rounds, total = bare.pop(ROUNDS, (1,))[0], Counter()
    for way in suite.ways:
        watched = run(suite, way, builds_folder, rounds, hang_seconds)
        watched.pop(ROUNDS, None)
        extension = watched.pop(EXTENSION, (None,))[0]
        package = settings.package_folder(suite.setting, builds_folder)
        if extension and not Path(extension).is_relative_to(package):
            watched[EXTENSION] = "failed", f"another build was used: {extension}"
        total.update(_report(f"{suite}, {way}", bare, watched))
    return total


def _report(title, bare, watched):
    counts = Counter(tests=len(bare) - 1, copies=watched.pop(COPIES, (0,))[0])
    counts["left out"] = sum(
        not is_evidence(outcome, watched.get(test, ("not run",))[0])
        for test, (outcome, _) in bare.items()
    )
    lines = []
    for test, explanation in compare(bare, watched):
        reasons = [why for name, why in plan.MAY_DIFFER.items() if fnmatchcase(test, name)]
        counts["excused" if reasons else "changed"] += 1
        if reasons:
            lines.append(f"  may differ: {test}: {reasons[0]}")
        elif counts["changed"] <= MOST_CHANGES_SHOWN or test == PROCESS:
            lines += [f"  CHANGED: {test}", *(f"      {it}" for it in explanation.splitlines())]
    if lines:
        print("\n".join([f"{title}:", *lines]), flush=True)
    return counts


def summary(counts):
    return (
        f"{counts['tests']:,} tests ({counts['left out']} left out), "
        f"{counts['copies']:,} copies of the heap, "
        f"{counts['changed']} changed, {counts['excused']} that may differ"
    )
