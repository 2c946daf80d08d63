"""The hooks that check a marked test."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import pytest

from leakwatch.checks.checker import Checker
from leakwatch.checks.peak import PeakMeter
from leakwatch.checks.pytest_plugin.checker import MarkedTestChecker
from leakwatch.checks.pytest_plugin.mark import Mark, read_mark
from leakwatch.checks.pytest_plugin.repeater import CannotRepeat, Repeater, first_line
from leakwatch.outputs import text
from pytest_leakwatch import UNDECIDED


@dataclass
class _Outcome:
    failures: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


class Plugin:
    """A test first runs as it would without the mark. If that passes, it is repeated."""

    def __init__(self) -> None:
        self._has_failed_subtest = False
        self._is_repeating = False
        self._mark: Mark | None = None  # from the end of a test's first call until its report
        self._meter: PeakMeter | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if not self._is_repeating:
            read_mark(item)  # a wrong argument is an error, and the test does not run

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        mark = None if self._is_repeating else read_mark(item)
        if mark:
            self._has_failed_subtest = False
            self._meter = PeakMeter(mark.peak_bytes) if mark.peak_bytes else None
        meter = self._meter if mark or self._is_repeating else None
        with meter.measuring() if meter and not meter.has_measured else nullcontext():
            yield
        self._mark = mark

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed_subtest |= report.failed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Only now is it known whether a `unittest.TestCase` has passed. Fixtures may also read the
        report as they are torn down."""
        mark, self._mark = self._mark, None
        report = yield
        if not mark or call.excinfo or self._has_failed_subtest:
            return report
        began = Checker.now()
        outcome = self._check(item, mark)
        if outcome.failures:  # made anew, so that `xfail` and other plugins see the failure
            fail = partial(pytest.fail, "\n".join(outcome.failures), pytrace=False)
            report = item.ihook.pytest_runtest_makereport(
                item=item, call=pytest.CallInfo.from_call(fail, "call")
            )
        report.start, report.stop = call.start, call.stop + (spent := Checker.now() - began)
        report.duration = call.duration + spent
        for properties in (report.user_properties, item.user_properties):
            properties.extend((UNDECIDED, doubt) for doubt in outcome.doubts)
        return report

    def _check(self, item: pytest.Item, mark: Mark) -> _Outcome:
        self._is_repeating = True
        try:
            outcome = _check_for_leaks(item, mark)
        except CannotRepeat as reason:
            outcome = _Outcome(doubts=[f"it was not checked for leaks, since {reason}"])
        except pytest.exit.Exception:
            raise
        # A fault of ours, or a timeout, must not end the whole session from within a report.
        except (Exception, pytest.fail.Exception) as error:  # noqa: BLE001
            outcome = _Outcome(doubts=[f"the check for leaks was cut short: {first_line(error)}"])
        finally:
            self._is_repeating = False
        if self._meter:
            outcome.failures += self._meter.excesses(item.name)
            outcome.doubts += self._meter.doubts()
        return outcome


def _check_for_leaks(item: pytest.Item, mark: Mark) -> _Outcome:
    with Repeater(item) as repeater:
        checker = MarkedTestChecker(mark, item.name.partition("[")[0])
        checker.check(item.name, repeater.run_again)
        report = checker.finish()
    if report.verdict == "leak":
        return _Outcome(failures=[text.diagnosis(report)])
    undecided = [text.message([it]) for it in report.findings if it.verdict == "undecided"]
    return _Outcome(doubts=[*checker.doubts, *undecided])
