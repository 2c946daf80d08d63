"""Runs one test again and again, with fresh function-scoped fixtures, and leaves no trace in pytest.

pytest has no public way to run a test twice, so all use of its private parts is here.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pytest

from leakwatch.outputs.phrases import plain
from leakwatch.support.masking import masked

_INTERRUPTIONS = (KeyboardInterrupt, pytest.exit.Exception)
MOST_ERROR_CHARACTERS = 200


class CannotRepeat(Exception):
    """The text is a clause that says why."""


def first_line(error: BaseException) -> str:
    line = masked(f"{type(error).__name__}: {error}").partition("\n")[0].removesuffix(": ")
    return plain(line[:MOST_ERROR_CHARACTERS])


class Repeater:
    """Enter it once the test's first call has its report. On leaving, the test is ready for
    pytest's own teardown, which ends the wider fixtures."""

    def __init__(self, item: pytest.Item) -> None:
        if not isinstance(item, pytest.Function):
            raise CannotRepeat("only a test function or method can be repeated")
        if item.config.getoption("trace", False):
            raise CannotRepeat("--trace would stop at each repetition")
        self._item: Any = item
        self._hooks = item.ihook  # `_unreported` gives the test itself others
        self._runs = 1
        self._last_folder: Path | None = None
        self._on_leaving = contextlib.ExitStack()

    def __enter__(self) -> Repeater:
        item = self._item
        error = self._run_phase("teardown")
        # pytest adds to these lists in each run.
        lists = (item._report_sections, item.user_properties, item.own_markers)
        self._lengths = [(each, len(each)) for each in lists]
        with contextlib.ExitStack() as stack:
            if error:  # pytest's own teardown reports it, as it would without the mark
                stack.callback(item.addfinalizer, partial(_raise, error))
            stack.callback(self._set_up_without_fixtures)
            if error:
                raise CannotRepeat("its teardown failed")
            stack.enter_context(_unreported(item))
            self._warnings = stack.enter_context(warnings.catch_warnings(record=True))
            self._on_leaving = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._on_leaving.close()

    def run_again(self) -> None:
        item = self._item
        self._runs += 1
        item._initrequest()
        if item.cls:  # a method gets a new instance of its class
            item._obj = None
            vars(item).pop("_instance", None)
        with warnings.catch_warnings():  # the test may change the filters
            error = self._run_phase("setup") or self._run_phase("call")
            folder = self._temporary_folder()
            error = self._run_phase("teardown") or error
        # pytest would keep thousands. The newest stays, as it may be the working directory now.
        if self._last_folder:
            shutil.rmtree(self._last_folder, ignore_errors=True)
        self._last_folder = folder
        self._forget_run()
        if error:
            raise CannotRepeat(f"run {self._runs} of it ended with {first_line(error)}")

    def _run_phase(self, when: Literal["setup", "call", "teardown"]) -> BaseException | None:
        """With the parent as the next item, a teardown ends only the function-scoped fixtures."""
        item, hooks = self._item, self._hooks
        arguments = {"nextitem": item.parent} if when == "teardown" else {}
        phase = partial(getattr(hooks, f"pytest_runtest_{when}"), item=item, **arguments)
        call = pytest.CallInfo.from_call(phase, when, _INTERRUPTIONS)
        hooks.pytest_runtest_makereport(item=item, call=call)  # fixtures such as tmp_path read it
        return call.excinfo.value if call.excinfo else None

    def _temporary_folder(self) -> Path | None:
        """That of pytest's own `tmp_path`. A suite's fixture of that name may give any folder."""
        fixture = self._item._request._fixture_defs.get("tmp_path")
        is_pytests = fixture and fixture.func.__module__ == pytest.TempPathFactory.__module__
        return fixture.cached_result[0] if is_pytests and fixture.cached_result else None

    def _forget_run(self) -> None:
        for each, length in self._lengths:
            del each[length:]
        self._warnings.clear()
        for fixture in self._item._request._fixture_defs.values():
            fixture._finalizers[:] = [it for it in fixture._finalizers if not _has_finished(it)]

    def _set_up_without_fixtures(self) -> None:
        """Plugins expect a setup before each teardown. Fixtures may expect a call between them."""
        item, last_arguments = self._item, self._item.funcargs
        item._initrequest()
        item.funcargs.update(last_arguments)
        with pytest.MonkeyPatch.context() as patch:
            for name in ("setup", "teardown"):
                patch.setitem(vars(item), name, lambda: None)
            self._run_phase("setup")


def _raise(error: BaseException) -> None:
    __tracebackhide__ = True
    raise error


def _has_finished(finalizer: object) -> bool:
    """A fixture keeps a finalizer for each one that has used it, even after that one's teardown."""
    fixture = isinstance(finalizer, partial) and getattr(finalizer.func, "__self__", None)
    return isinstance(fixture, pytest.FixtureDef) and fixture.cached_result is None


class _HooksWithoutReports:
    """Subtests report themselves through the hooks, in the midst of a call."""

    def __init__(self, hooks: Any) -> None:
        self._hooks = hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
        """A failed subtest ends the repetition, before pytest can count it against the first run."""
        report = self._hooks.pytest_runtest_makereport(item=item, call=call)
        if report.failed and call.excinfo:
            raise call.excinfo.value
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        pass


@contextlib.contextmanager
def _unreported(item: pytest.Item) -> Iterator[None]:
    """Keeps the repetitions out of the results, the logs and the terminal."""
    config, hooks = item.config, _HooksWithoutReports(item.ihook)
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setitem(vars(item.session), "gethookproxy", lambda path: hooks)
        patch.setattr(config.option, "setupshow", False, raising=False)
        if logs := config.pluginmanager.get_plugin("logging-plugin"):
            for handler in (logs.log_cli_handler, logs.log_file_handler):
                patch.setattr(handler, "level", logging.CRITICAL + 1)
        if config.getoption("capture", "no") != "fd":
            stack.enter_context(_output_discarded())
        yield


@contextlib.contextmanager
def _output_discarded() -> Iterator[None]:
    def flush() -> None:
        sys.stdout.flush()
        sys.stderr.flush()

    with contextlib.ExitStack() as stack, open(os.devnull, "wb") as nowhere:
        flush()
        for descriptor in (1, 2):
            stack.callback(os.close, saved := os.dup(descriptor))
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        stack.callback(flush)
        yield
