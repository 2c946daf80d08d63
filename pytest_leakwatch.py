"""What pytest loads in every suite. leakwatch itself is imported only once a test has the mark.

This is outside the package, since importing that prepares the process to be watched. It must load
in any release of pytest.
"""

from __future__ import annotations

from typing import Any

import pytest

MARK = "leakwatch"
# The key of a doubt among a report's `user_properties`, which reach xdist's controller and JUnit XML.
UNDECIDED = "leakwatch_undecided"


def pytest_addoption(pluginmanager: Any) -> None:
    """pytest would parse and rewrite each of leakwatch's modules as it is imported, as it does for
    any package that has a plugin. That takes seconds, and it has no public way to opt out."""
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("leakwatch")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARK}(peak=None, seconds=2, ignore=None): fail if repeating the test leaks memory, or if "
        "it needs more than `peak`, such as '100MiB', above what it started with",
    )


def pytest_collection_finish(session: pytest.Session) -> None:
    """Before any fixture can have replaced the clock or the file system."""
    if not session.config.getoption("collectonly"):
        for item in session.items:
            _load_if_marked(item)


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """A fixture may have added the mark."""
    _load_if_marked(item)


def _load_if_marked(item: pytest.Item) -> None:
    if item.get_closest_marker(MARK):
        from leakwatch.checks.pytest_plugin import register

        register(item.config)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    doubts = [
        f"{report.nodeid}: {text}"
        for reports in terminalreporter.stats.values()
        for report in reports
        if getattr(report, "when", None) == "call"
        for key, text in getattr(report, "user_properties", ())
        if key == UNDECIDED
    ]
    if doubts:
        terminalreporter.section("leakwatch could not tell", yellow=True)
        terminalreporter.line("\n".join(doubts))
