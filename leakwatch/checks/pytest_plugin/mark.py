"""The arguments of `@pytest.mark.leakwatch`."""

from __future__ import annotations

from dataclasses import dataclass

import pytest

from leakwatch.checks.quick_checker import QuickChecker
from leakwatch.settings import Settings, count_of_seconds, size_in_bytes
from pytest_leakwatch import MARK

KEYWORDS = ("peak", "seconds", "ignore")


@dataclass(frozen=True)
class Mark:
    peak_bytes: int | None
    seconds: float
    settings: Settings


def read_mark(item: pytest.Item) -> Mark | None:
    """None if the test is not to be checked. A test's own keywords come before those of its class
    and its module."""
    marks = list(item.iter_markers(MARK))
    try:
        return _combined(marks) if marks else None
    except ValueError as error:
        reason = str(error).removeprefix("leakwatch: ")
    pytest.fail(f"leakwatch: cannot use the mark on {item.nodeid}: {reason}", pytrace=False)


def _combined(marks: list[pytest.Mark]) -> Mark | None:
    given = {name: value for mark in reversed(marks) for name, value in mark.kwargs.items()}
    if any(mark.args for mark in marks):
        raise ValueError("its arguments need names, as in peak='100MiB'")
    if unknown := given.keys() - KEYWORDS:
        raise ValueError(f"it has no argument {min(unknown)!r}, only {', '.join(KEYWORDS)}")
    peak, seconds = given.get("peak"), given.get("seconds")
    mark = Mark(
        None if peak is None else size_in_bytes("peak", peak),
        QuickChecker.SECONDS if seconds is None else count_of_seconds(seconds),
        Settings.read({"ignore": given.get("ignore")}),
    )
    return mark if mark.settings.enabled else None
