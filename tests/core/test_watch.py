"""`LeakWatch` and its settings at work."""

import copy
import os
import signal
import sys

import pytest

from benchmarks.boards import board
from leakwatch import LeakWatch
from leakwatch.outputs.report_file import read_report
from tests.programs import run, start

LEAKS = """
    import os, sys, tests.fast_time as time, tracemalloc, leakwatch
    kept = []
    def step(watch):
        kept.append(os.urandom(40_000))
        time.sleep(max(began + len(kept) / 100 - time.monotonic(), 0))
        watch.step()
    began = time.monotonic()
"""
LINE = "program.py:5"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.fast_clock
def test_what_was_known_survives_the_end_of_the_run(number):
    source = LEAKS + "    with leakwatch.LeakWatch() as watch:\n        while True: step(watch)"
    with start(source) as program:
        program.until_leak()
        tag = f"leakwatch/tracemalloc/{LINE}/blocks_diff"
        program.until(lambda _: tag in board(program.folder).Tags()["scalars"])
        program.process.send_signal(number)
        program.process.wait()
    assert program.report["findings"][0]["holder"] == "kept"
    assert program.report["state"] == ("running" if number == signal.SIGKILL else "finished")
    events = board(program.folder)
    assert events.Scalars(f"leakwatch/sites/{LINE}/live")[-1].value > 6
    assert events.Scalars("leakwatch/objects/total")[-1].value > 1000
    assert LINE.encode() in events.Tensors("leakwatch/diagnosis")[-1].tensor_proto.string_val[0]


@pytest.mark.fast_clock
def test_the_forecast_the_hook_and_the_clean_stop():
    program = run(LEAKS + """
    import psutil
    from leakwatch.watch import LeakWatch
    limit, heard, forecast = psutil.Process().memory_info().rss + 170 * 2**20, [], None
    with LeakWatch(memory_limit=limit, on_finding=heard.append, stop_before_limit=True, planned_steps=10**6) as watch:
        while not watch.should_stop:
            step(watch)
            forecast = forecast or watch.report.forecast
    left = (limit - psutil.Process().memory_info().rss) / 40_000
    assert 0 < left < 1500, left
    assert abs(forecast.step / (len(kept) + left) - 1) < 0.2 and forecast.fits is False, forecast
    assert [finding.holder for finding in heard] == ["kept"]
    """)  # fmt: skip
    assert "stopping training" in program.output


def test_watches_inside_each_other_share_one_session_and_each_folder_gets_a_report(tmp_path):
    with LeakWatch(log_dir=tmp_path / "outer") as outer:
        with LeakWatch(log_dir=tmp_path / "inner") as inner, LeakWatch() as plain:
            plain.step(4)
            assert inner._watch.session is outer._watch.session
        assert read_report(tmp_path / "outer").state == "running"
    assert sorted(os.listdir(tmp_path)) == ["inner", "outer"]
    assert [read_report(each).state for each in tmp_path.iterdir()] == ["finished"] * 2


def test_a_deep_copy_counts_its_own_steps():
    original = LeakWatch(planned_steps=10)
    with copy.deepcopy(original) as watch:
        watch.step(3)
    assert (watch.report.step, original.report.step) == (3, None)


def test_the_report_prints_and_draws_itself():
    with LeakWatch() as watch:
        pass
    assert str(watch.report).startswith("leakwatch: undecided")
    assert "<h1>Undecided</h1>" in watch.report._repr_html_()
    assert watch.report.to_dict()["format"] == 1


def test_a_callback_imports_no_framework_and_nothing_of_the_command_line():
    heavy = "torch tensorflow keras jax ray gymnasium stable_baselines3 numpy click jinja2"
    program = run(f"""
        import sys, leakwatch
        with leakwatch.LeakWatch():
            print("loaded", set({heavy.split()}) & set(sys.modules))
    """)
    assert "loaded set()" in program.output


def test_a_missing_framework_is_named_with_its_install_command(monkeypatch):
    for name in [
        name for name in sys.modules if name.startswith(("stable_baselines3", "leakwatch.sb3"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[sb3\]'"):
        import leakwatch.sb3  # noqa: F401
