"""The kinds of suite. Making one imports its code, and `run` records each test as it ends."""

import importlib.util
import os
import runpy
import sys
import threading
import time
import traceback
import unittest

from benchmarks.harmless import allocating_libraries, lifetimes
from benchmarks.harmless.forks import fork_and_wait, start_allocating_threads

ROUNDS = "rounds"
# The outcome of a test whose own verdict is that the machine was too slow.
TOO_SLOW = "too slow"


class Unittest:
    """A quick suite is repeated, or it would end before the heap was copied."""

    LEAST_SECONDS, MOST_ROUNDS = 1.5, 50

    def __init__(self, name, record):
        self._record = record
        if name.startswith("test."):
            from test import support

            # Without the tests that need the network, a display or gigabytes of memory.
            support.verbose, support.use_resources = 0, {}
        try:  # the loader would turn a module that cannot be imported into one failed test
            self._module = importlib.import_module(name)
        except unittest.SkipTest:
            self._module = None

    def run(self, rounds):
        """With no number of `rounds`, this finds one."""
        done, end = 0, time.monotonic() + self.LEAST_SECONDS
        while self._module and done < (rounds or self.MOST_ROUNDS):
            tests = unittest.defaultTestLoader.loadTestsFromModule(self._module)
            tests.run(_Result(self._end_test))
            done += 1
            if not rounds and time.monotonic() > end:
                break
        self._record(ROUNDS, done, "")

    def _end_test(self, test, outcome, detail):
        self._record(test, outcome, detail)


class _Result(unittest.TestResult):
    def __init__(self, end_test):
        super().__init__()
        self._end_test, self._is_too_slow = end_test, False
        self._before = self._counts()  # Python 3.12.1 stops a skipped test without starting it

    def _counts(self):
        return len(self.errors), len(self.failures), len(self.skipped)

    def startTest(self, test):
        self._before = self._counts()

    def addSkip(self, test, reason):
        """gevent skips a test that has lost a race with the clock, with a `FlakyTest` error."""
        super().addSkip(test, reason)
        self._is_too_slow = type(sys.exc_info()[1]).__name__.startswith("FlakyTest")

    def stopTest(self, test):
        errors, failures, skipped = map(int.__sub__, self._counts(), self._before)
        faults = [*self.errors[self._before[0] :], *self.failures[self._before[1] :]]
        detail = "".join(text for _, text in faults)
        outcome = "failed" if errors or failures else "skipped" if skipped else "passed"
        if self._is_too_slow or "in assertTimeWithinRange" in detail:
            outcome = TOO_SLOW
        self._end_test(test.id(), outcome, detail)
        self._before, self._is_too_slow = self._counts(), False


class ForkingUnittest(Unittest):
    """The main thread forks after each test."""

    def __init__(self, name, record):
        start_allocating_threads()
        super().__init__(name, record)

    def _end_test(self, test, outcome, detail):
        super()._end_test(test, outcome, detail)
        fork_and_wait(self._record)


class ForkingUnittestOnce(ForkingUnittest):
    """For tests that change the process for good, as those of monkey-patching do."""

    MOST_ROUNDS = 1


class Script:
    """A test that is a program of its own. Its verdict is the process's exit status."""

    def __init__(self, name, record):
        self._name, self._record = name, record
        start_allocating_threads()

    def run(self, rounds):
        del sys.argv[1:]
        sys.path.insert(0, os.path.dirname(importlib.util.find_spec(self._name).origin))
        fork_and_wait(self._record)
        try:
            runpy.run_module(self._name, run_name="__main__", alter_sys=True)
        except SystemExit as end:
            if end.code:
                raise
        self._record(self._name, "passed", "")


class Pytest:
    def __init__(self, name, record):
        self._name, self._record = name, record

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._record(f"{self._name}.{report.head_line}", report.outcome, report.longreprtext)

    def run(self, rounds):
        import pytest

        options = ["-q", "-m", "not slow", "-p", "no:cacheprovider", "-p", "no:xdist"]
        status = pytest.main([*options, "--rootdir=.", "--pyargs", self._name], [self])
        if status.name not in ("OK", "TESTS_FAILED", "NO_TESTS_COLLECTED"):
            raise SystemExit(status)


class Lifetimes:
    def __init__(self, seeds, record):
        self._seeds, self._record = range(*map(int, seeds.split("-"))), record

    def run(self, rounds):
        for seed in self._seeds:
            self._record(f"seed {seed}", lifetimes.log_of(seed), "")


class Library:
    """A thread for each of a library's jobs repeats it, while the main thread forks.

    The name is the library's and the least number of forks, as in "polars-100".
    """

    ROWS = (30_000, 100_000, 400_000)

    def __init__(self, name, record):
        self._library, _, forks = name.partition("-")
        self._record, self._forks_to_go = record, int(forks)
        self._jobs = getattr(allocating_libraries, self._library)()
        for job in self._jobs:  # an allocator sets its fork handlers only once it is used
            job(self.ROWS[0])

    def run(self, rounds):
        threads = [threading.Thread(target=self._repeat, args=(job,)) for job in self._jobs]
        for thread in threads:
            thread.start()
        while self._forks_to_go:
            fork_and_wait(self._record)
            self._forks_to_go -= 1
        for thread in threads:
            thread.join()

    def _repeat(self, job):
        name, answers = f"{self._library}.{job.__name__}", set()
        try:
            while not answers or self._forks_to_go:
                answers.update(f"{rows} rows: {job(rows)}" for rows in self.ROWS)
        except Exception:  # noqa: BLE001 - it is the job's outcome
            self._record(name, "failed", traceback.format_exc())
        else:
            self._record(name, sorted(answers), "")


KINDS = {
    "unittest": Unittest,
    "forking-unittest": ForkingUnittest,
    "forking-unittest-once": ForkingUnittestOnce,
    "script": Script,
    "pytest": Pytest,
    "lifetimes": Lifetimes,
    "library": Library,
}
