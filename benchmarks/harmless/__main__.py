"""Runs other people's code bare and under a forced watch, and compares the results one by one."""

import argparse
import platform
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harmless import plan
from benchmarks.harmless.comparison import HANG_SECONDS, check, summary
from benchmarks.harmless.settings import Settings


def chosen_suites(options):
    parts = plan.parts(options.short)
    for part, suites in parts.items():
        if not options.names or part in options.names:
            if not suites:
                print(f"This interpreter has nothing for the part {part}.")
            yield from suites
        else:
            words = [name for name in options.names if name not in parts]
            yield from (suite for suite in suites if any(word in str(suite) for word in words))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these parts, or suites with such a word")
    parser.add_argument("--list", action="store_true", help="show the parts and their suites")
    parser.add_argument("--short", action="store_true", help="a few minutes' worth")
    parser.add_argument("--way", choices=plan.EVERY_WAY, help="only this way of watching")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--hang-seconds", type=float, default=HANG_SECONDS, help="for one test")
    options = parser.parse_args()
    if options.list:
        for part, suites in plan.parts(options.short).items():
            print(part, *(f"  {suite}: {', '.join(suite.ways)}" for suite in suites), sep="\n")
        return
    suites = list(chosen_suites(options))
    if options.way:
        suites = [each._replace(ways=(options.way,)) for each in suites if options.way in each.ways]
    if not suites:
        parser.error("no suite has been chosen: see --list")
    with Settings() as settings, ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(lambda suite: check(suite, settings, options.hang_seconds), suites)
        total = sum(results, Counter())
    print(f"Python {platform.python_version()}, {len(suites)} suites: {summary(total)}")
    if total["broken"]:
        print(f"{total['broken']} suites could not be compared.")
    raise SystemExit(
        bool(total["changed"] or total["broken"] or total["tests"] == total["left out"])
    )


if __name__ == "__main__":
    main()
