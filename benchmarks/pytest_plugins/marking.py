"""A pytest plugin that gives each case the mark of the tool that `--tool` names."""

import functools
import time

import pytest

# pytest-memray's docs say to run the code in a loop, and their example has 100 turns.
TURNS, MOST_LOOP_SECONDS = 100, 3


def pytest_addoption(parser):
    parser.addoption("--tool")


def pytest_configure(config):
    config.addinivalue_line("markers", "once: it cannot be looped")


def looped(function):
    @functools.wraps(function)
    def loop(**arguments):
        deadline = time.monotonic() + MOST_LOOP_SECONDS
        for _ in range(TURNS):
            function(**arguments)
            if time.monotonic() > deadline:
                break

    return loop


def pytest_collection_modifyitems(config, items):
    marks = {
        "leakwatch": lambda: pytest.mark.leakwatch,
        "memray-docs": lambda: pytest.mark.limit_leaks("1 MB"),
        "memray-warm": lambda: pytest.mark.limit_leaks("100 KB"),
        "memray-objects": lambda: pytest.mark.limit_leaked_objects,
        "leakwatch-peak": lambda: pytest.mark.leakwatch(peak="100MiB"),
        "memray-peak": lambda: pytest.mark.limit_memory("100 MB"),
    }
    for item in items if (mark := marks.get(config.option.tool)) else ():
        item.add_marker(mark())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """pytest-memray starts to track only after this."""
    tool = item.config.option.tool
    if item.get_closest_marker("once"):
        return
    if tool in ("memray-warm", "memray-objects"):
        item.obj(**{name: item.funcargs[name] for name in item._fixtureinfo.argnames})
    if tool in ("memray-docs", "memray-warm"):
        item.obj = looped(item.obj)
