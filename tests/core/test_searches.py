"""Watches that follow each other in a process, as the trials of a search do."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.boards import board
from leakwatch import LeakWatch
from leakwatch.analysis.heap.holders import judged_by_age
from leakwatch.model.readings import Holder, Line
from leakwatch.outputs.history import read_history
from leakwatch.outputs.report_file import read_report
from tests.programs import run

SEARCH = """
    import itertools, os, tests.fast_time as time, numpy as np
    from leakwatch import LeakWatch
    results, scores, since_the_verdict = [], np.ones(0), itertools.count()
    def trial(size, seconds):
        model = np.ones(size, "uint8")
        with LeakWatch() as watch:
            for _ in range(5):
                time.sleep(seconds / 5)
                watch.step()
        return model, watch.report
"""
ONE_FOLDER = {"LEAKWATCH_LOG_DIR": ""}


def only_folder():
    (folder,) = Path("leakwatch_logs").iterdir()
    return folder


@pytest.mark.parametrize(
    ("keep", "seconds", "holder", "line"),
    [
        ("results.append(model)", 0.1, "results", 6),
        ("results.append(model)", 4, "results", 6),
        ("scores = np.concatenate([scores, model[::8]])", 0.2, "scores", 14),
    ],
    ids=["short trials", "long trials", "a growing array"],
)
@pytest.mark.fast_clock
def test_a_search_that_keeps_something_from_each_trial(keep, seconds, holder, line):
    program = run(SEARCH + f"""\
    while True:
        model, report = trial({int(seconds * 2**20)}, {seconds})
        {keep}
        # The first verdict may rest on three trials, whose rate is rough if a reading comes late.
        if report.verdict == "leak" and next(since_the_verdict) == 6: break
    """, **ONE_FOLDER)  # fmt: skip
    folder = only_folder()
    (finding,) = read_report(folder).findings
    assert (finding.holder, finding.sites[0].line) == (holder, line)
    assert finding.per_step == pytest.approx(seconds * 2**20 / 5, rel=0.25)
    assert program.output.count(str(folder)) == 1
    assert program.output.count("leakwatch: undecided") == 1
    assert not [each for each in folder.iterdir() if each.is_dir()]


@pytest.mark.parametrize(
    ("size", "seconds"),
    [("2**20", 0.1), ("number * 2**18", 0.3), ("number * 2**23", 4), ("number * 7 % 11 << 22", 1)],
    ids=["alike", "ever larger", "ever larger and long", "larger and smaller"],
)
@pytest.mark.fast_clock
def test_a_search_that_frees_its_models_raises_no_alarm(size, seconds):
    program = run(SEARCH + f"""\
    for number in range(1, {int(40 / (seconds + 0.05))}):
        model, report = trial({size}, {seconds})
        results.append(float(model.sum()))
        assert not report.findings, report
    """, **ONE_FOLDER)  # fmt: skip
    assert len(program.output.splitlines()) <= 3, program.output


@pytest.mark.parametrize("grew", [None, False])
def test_the_present_model_is_no_holder_where_earlier_ones_are_kept(grew):
    shares = {Line("search.py", 6): 1.0}
    found = [Holder(name, "list", shares=shares, grew=grew) for name in ("results", "layers")]
    assert [each.grew for each in judged_by_age(found, found[:1])] == [None, False]
    found[1] = replace(found[1], grew=True)
    assert judged_by_age(found, found[:1]) == tuple(found)


@pytest.mark.fast_clock
def test_the_warm_ups_of_unrelated_trainings_do_not_add_up_to_a_leak():
    program = run("""
        import os, tests.fast_time as time
        from leakwatch import LeakWatch
        def batches(watch, seconds):
            ends = time.monotonic() + seconds
            while time.monotonic() < ends:
                yield time.sleep(0.1), watch.step()
        with LeakWatch() as watch:
            images = [os.urandom(150_000) for _ in batches(watch, 13)]
        with LeakWatch() as watch:
            tokens = [os.urandom(150_000) for _ in batches(watch, 13)]
            list(batches(watch, 5))
    """)
    assert "leak in" not in program.output


def test_the_calls_have_one_history_and_one_axis():
    for _ in range(3):
        with LeakWatch() as watch:
            watch.step(10)
    steps = [event.step for event in board(only_folder()).Scalars("leakwatch/rss")]
    assert (steps, steps[-1]) == (sorted(steps), 30)
    steps = [record.step for record in read_history(only_folder())]
    assert (steps, {*steps}) == (sorted(steps), {0, 10, 20, 30})


def test_a_trials_own_folder_has_its_own_steps():
    for name in "ab":
        with LeakWatch(log_dir=name) as watch:
            watch.step(10)
    assert {name: read_report(Path(name)).step for name in os.listdir()} == {"a": 10, "b": 10}


@pytest.mark.fast_clock
def test_each_watch_has_its_own_settings_and_other_work_gets_no_earlier_finding():
    program = run("""
        import os, tests.fast_time as time, tracemalloc
        from leakwatch import LeakWatch
        kept, heard = [], []
        def train(until, **settings):
            with LeakWatch(**settings) as watch:
                while not until(watch.report):
                    kept.append(os.urandom(40_000)), time.sleep(0.01), watch.step()
            return watch.report
        assert train(lambda report: report.ignored, ignore="kept").verdict != "leak"
        assert train(bool, on_finding=heard.append).verdict == "leak"
        assert [each.holder for each in heard] == ["kept"]
        with LeakWatch() as other:
            pass
        assert (other.report.verdict, other.report.findings) == ("undecided", ())
        with LeakWatch(snapshots="always"):
            assert tracemalloc.is_tracing()
        with LeakWatch():
            assert not tracemalloc.is_tracing()
    """, **ONE_FOLDER)  # fmt: skip
    assert "withdrawn" not in program.output
    assert program.output.count(str(only_folder())) == 1
    assert "leak" in [read_report(each).verdict for each in only_folder().glob("run-*")]


def test_nothing_goes_on_after_the_only_call_or_for_long_after_the_last():
    run("""
        import glob, os, tempfile, time, psutil
        from leakwatch import LeakWatch
        from leakwatch.run import session
        def wait_for_rest():
            while psutil.Process().num_threads() > threads or glob.glob(spools):
                time.sleep(0.05)
        with LeakWatch(enabled=False):
            threads, spools = psutil.Process().num_threads() + 1, tempfile.gettempdir() + "/leakwatch-*"
        session.LINGER_SECONDS = 10**6
        with LeakWatch():
            pass
        wait_for_rest()
        session.LINGER_SECONDS = 1
        with LeakWatch():
            pass
        wait_for_rest()
    """)
