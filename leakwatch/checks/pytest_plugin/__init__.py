"""`@pytest.mark.leakwatch`. `pytest_leakwatch.py` registers this once a test has the mark."""

from __future__ import annotations

import pytest

# Before this release, each use of a wider fixture leaves a finalizer that looks like any other.
OLDEST_PYTEST = (8, 2)
_NAME = "leakwatch-checks"


def register(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(_NAME):
        return
    if getattr(pytest, "version_tuple", ()) < OLDEST_PYTEST:
        oldest = ".".join(map(str, OLDEST_PYTEST))
        raise pytest.UsageError(
            f"leakwatch: the mark needs pytest {oldest} or later, not {pytest.__version__}"
        )
    from leakwatch.checks.pytest_plugin.hooks import Plugin

    config.pluginmanager.register(Plugin(), _NAME)
