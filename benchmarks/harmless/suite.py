"""Runs one suite in this process, and writes a line for each test as it ends.

usage: python -m benchmarks.harmless.suite bare|watched KIND NAME ROUNDS RESULTS
"""

import faulthandler
import importlib
import json
import sys
import time
import unittest
from functools import partial

from benchmarks.harmless import lifetimes

COPIES, ROUNDS = "copies of the heap", "rounds"
LEAST_SECONDS, MOST_ROUNDS = 1.5, 50


def run_unittest(name, record, rounds):
    """A quick suite is repeated, or it would end before the heap was copied. With no number of
    `rounds`, this finds one."""

    class Result(unittest.TestResult):
        before = (0, 0, 0)  # Python 3.12.1 stops a skipped test without starting it

        def startTest(self, test):
            self.before = self.counts()

        def counts(self):
            return len(self.errors), len(self.failures), len(self.skipped)

        def stopTest(self, test):
            errors, failures, skipped = map(int.__sub__, self.counts(), self.before)
            faults = [*self.errors[self.before[0] :], *self.failures[self.before[1] :]]
            outcome = "failed" if errors or failures else "skipped" if skipped else "passed"
            record(test.id(), outcome, "".join(text for _, text in faults))
            self.before = self.counts()

    if name.startswith("test."):
        from test import support

        # Without the tests that need the network, a display or gigabytes of memory.
        support.verbose, support.use_resources = 0, {}
    try:  # the loader would turn a module that cannot be imported into one failed test
        module = importlib.import_module(name)
    except unittest.SkipTest:
        return
    done, end = 0, time.monotonic() + LEAST_SECONDS
    while done < rounds if rounds else not done or (time.monotonic() < end and done < MOST_ROUNDS):
        unittest.defaultTestLoader.loadTestsFromModule(module).run(Result())
        done += 1
    record(ROUNDS, done, "")


def run_pytest(name, record, rounds):
    import pytest

    class Plugin:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                record(f"{name}.{report.head_line}", report.outcome, report.longreprtext)

    options = ["-q", "-m", "not slow", "-p", "no:cacheprovider", "-p", "no:xdist"]
    status = pytest.main([*options, "--rootdir=.", "--pyargs", name], [Plugin()])
    if status.name not in ("OK", "TESTS_FAILED", "NO_TESTS_COLLECTED"):
        raise SystemExit(status)


def run_lifetimes(seeds, record, rounds):
    for seed in range(*map(int, seeds.split("-"))):
        record(f"seed {seed}", lifetimes.log_of(seed), "")


def main(mode, kind, name, rounds, results):
    def record(test, outcome, detail):
        with open(results, "a") as file:  # some tests close every descriptor
            print(json.dumps([test, outcome, detail]), file=file)

    faulthandler.enable()
    run = partial(globals()[f"run_{kind}"], name, record, int(rounds))
    if mode == "bare":
        run()
        return
    from benchmarks.harmless.forced import forced_watch

    with forced_watch() as counts:
        run()
    record(COPIES, counts.copies, "")
    for fault in counts.faults[:1]:
        record("the watch", "failed", fault)


if __name__ == "__main__":
    main(*sys.argv[1:])
