"""Where the interpreter's layout is unknown, nothing reads raw memory, and the report says what is lost."""

import subprocess
import sys

import pytest

from tests.core.exploring import NO_EXTENSION
from tests.programs import ROOT, run

LATER = "sys.version_info = (3, 99, 0, 'final', 0)"
FREE_THREADED = "sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1"


@pytest.mark.parametrize(("pretence", "count"), [("", 3), (LATER, 0), (FREE_THREADED, 0)])
def test_the_extensions_are_built_only_for_a_known_layout(pretence, count):
    source = f"""
import runpy, sys, sysconfig
from unittest.mock import Mock
setuptools = sys.modules["setuptools"] = Mock()
{pretence}
runpy.run_path("setup.py")
print(len(setuptools.setup.call_args.kwargs["ext_modules"]))
"""
    assert int(subprocess.check_output([sys.executable, "-c", source], cwd=ROOT)) == count


@pytest.mark.parametrize(("has_gil", "holder"), [(True, "kept"), (False, None)])
@pytest.mark.fast_clock
def test_without_them_no_frame_is_read_and_with_no_gil_no_object(has_gil, holder):
    program = run(NO_EXTENSION + f"""
    import os, tests.fast_time as time
    sys._is_gil_enabled, events, kept = lambda: {has_gil}, set(), []
    sys.addaudithook(lambda event, _: events.add(event))
    import leakwatch
    with leakwatch.LeakWatch() as watch:
        while watch.report.verdict != "leak":
            kept.append(os.urandom(40_000)), watch.step(), time.sleep(0.02)
    print("read", "sys._current_frames" in events, any(each[:6] == "gc.get" for each in events))
    """)  # fmt: skip
    assert f"read False {has_gil}" in program.output
    (finding,) = program.report["findings"]
    assert (finding["sites"][0]["line"], finding["holder"]) == (9, holder)
    assert ("no holders" in " ".join(program.report["notes"])) != has_gil
