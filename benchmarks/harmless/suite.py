"""Runs other people's code bare and under a forced watch, and compares the results one by one."""

import platform
from collections import Counter
from functools import partial

from benchmarks.harmless import plan
from benchmarks.harmless.comparison import HANG_SECONDS, check, summary
from benchmarks.suite import Case, Figures, Result, failed

AT_ONCE = 2


def _compare(tests, hang_seconds, folder):
    counts = check(tests, folder.parent / "builds", hang_seconds)
    checks = {"changed": not counts["changed"], "could not be compared": not counts["broken"]}
    return Result(summary(counts), failed(checks), dict(counts))


def _cells(parts, results):
    total = sum((Counter(each.values) for each in results), Counter())
    broken = f"; {total['broken']} suites could not be compared" * bool(total["broken"])
    return {
        "parts": parts,
        "tests": f"{total['tests'] - total['left out']:,}",
        "changed": f"{total['changed'] or 'none'}{broken}",
    }


def harmless(short=False, ways=plan.EVERY_WAY, hang_seconds=HANG_SECONDS):
    """Other people's tests, bare and under a forced watch, compared one by one.

    `short` runs a little of each part. `ways` are those of watching, and `hang_seconds` is for one test.
    """
    python, parts, cases = platform.python_version(), plan.parts(short), []
    for part, suites in parts.items():
        for tests in suites:
            if own := tuple(way for way in tests.ways if way in ways):
                run = partial(_compare, tests._replace(ways=own), hang_seconds)
                cases.append(Case(f"{part} {tests.name} on {python}", run, at_once=AT_ONCE))
    lacking = [part for part, suites in parts.items() if not suites]
    covered = f"all but {', '.join(lacking)}" if lacking else "all"
    yield Figures("harmless", f"Python {python}", cases, partial(_cells, covered))
