"""Runs other people's tests bare and under a forced watch, and compares the results one by one."""

import argparse
import difflib
import json
import platform
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import trial
from benchmarks.harmless import plan
from benchmarks.harmless.suite import COPIES, ROUNDS
from leakwatch.boundary import RAISE_VARIABLE

ROOT = Path(__file__).parent.parent.parent
HANG_SECONDS = 900
PROCESS = "the process"


def run(suite, mode, rounds=0):
    """Each test's outcome and detail, and the process's own."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        results = Path(folder, "results")
        results.touch()
        with trial.running(
            ["-m", "benchmarks.harmless.suite", mode, *suite, rounds, results],
            Path(folder, "logs"),
            cwd=folder,
            PYTHONPATH=str(ROOT),
            PYTHONHASHSEED="0",
            GREENLET_SKIP_LEAKCHECKS="1",  # they count every object of the process, ours too
            **{RAISE_VARIABLE: ""},  # as for a user, the watch goes on after a fault
        ) as process:
            try:
                end = f"status {process.wait(HANG_SECONDS)}"
            except subprocess.TimeoutExpired:
                end = "hung"
        output = Path(folder, "logs", "output").read_text(errors="replace")
        outcomes = {}
        for test, outcome, detail in map(json.loads, results.read_text().splitlines()):
            if outcomes.get(test, ("passed",))[0] == "passed":  # in every round so far
                outcomes[test] = outcome, detail
        return {**outcomes, PROCESS: (end, output[-3000:])}


def compare(bare, watched):
    """The tests whose outcomes differ, each with its explanation."""
    for test in bare | watched:
        before, after = (each.get(test, ("not run", "")) for each in (bare, watched))
        if before[0] == after[0]:
            continue
        if isinstance(before[0], list) and isinstance(after[0], list):
            yield test, "\n".join(difflib.unified_diff(before[0], after[0], lineterm="", n=1))
        else:
            yield test, f"bare: {before[0]}; watched: {after[0]}\n{before[1]}{after[1]}"[-3200:]


def check(suite):
    bare = run(suite, "bare")
    end, output = bare[PROCESS]
    if end != "status 0":
        print(f"{suite.name}: NOT COMPARED, as it ends with {end} even bare\n{output}", flush=True)
        return Counter(broken=1)
    watched = run(suite, "watched", bare.pop(ROUNDS, (1,))[0])
    watched.pop(ROUNDS, None)
    counts = Counter(tests=len(bare) - 1, copies=watched.pop(COPIES, (0,))[0])
    counts["failing"] = sum(outcome == "failed" for outcome, _ in bare.values())
    lines = []
    for test, explanation in compare(bare, watched):
        reasons = [why for name, why in plan.MAY_DIFFER.items() if fnmatchcase(test, name)]
        counts["excused" if reasons else "changed"] += 1
        if counts["changed"] <= 5 or test == PROCESS:
            lines.append(f"  may differ: {test}: {reasons[0]}" if reasons else f"  CHANGED: {test}")
            lines += [f"      {line}" for line in explanation.splitlines()[-25:] if not reasons]
    print(f"{suite.name}: {summary(counts)}", *lines, sep="\n", flush=True)
    return counts


def summary(counts):
    return (
        f"{counts['tests']:,} tests ({counts['failing']} fail even bare), "
        f"{counts['copies']:,} copies of the heap, "
        f"{counts['changed']} changed, {counts['excused']} that may differ"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the suites that have one of these")
    parser.add_argument("--short", action="store_true", help="a few minutes' worth")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    suites = [
        suite
        for suite in plan.suites(options.short)
        if not options.words or any(word in " ".join(suite) for word in options.words)
    ]
    with ThreadPoolExecutor(options.jobs) as pool:
        total = sum(pool.map(check, suites), Counter())
    print(f"Python {platform.python_version()}, {len(suites)} suites: {summary(total)}")
    if total["broken"]:
        print(f"{total['broken']} suites could not be compared.")
    if not any(suite.name.startswith("test.") for suite in plan.suites(is_short=True)):
        print("This interpreter ships none of CPython's own tests.")
    raise SystemExit(
        bool(total["changed"] or total["broken"] or not total["tests"] or not total["copies"])
    )


if __name__ == "__main__":
    main()
