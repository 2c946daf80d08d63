"""Finds memory leaks in ML and RL training: the process, the line and the holder.

PYTEST_DONT_REWRITE: without this word, pytest warns if leakwatch was imported before it started.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from leakwatch import startup as _startup

if TYPE_CHECKING:
    from leakwatch.checks import check_callable, check_env
    from leakwatch.report import Finding, Report
    from leakwatch.watch import LeakWatch

__all__ = ["Finding", "LeakWatch", "Report", "check_callable", "check_env"]

# Loaded on first use: each worker imports this package, and needs little of it.
_HOMES = {
    "Finding": "report",
    "Report": "report",
    "LeakWatch": "watch",
    "check_callable": "checks",
    "check_env": "checks",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'leakwatch' has no attribute {name!r}")
    return getattr(import_module(f"leakwatch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


try:
    import_module("leakwatch.attach.entry").prepare()
except Exception:
    # `leakwatch run` must reach its command even with a broken extension. It meets the fault again
    # as it starts the watch, and tells of it then.
    if not (sys.argv[1:2] == ["run"] or _startup.is_under_run()):
        raise
