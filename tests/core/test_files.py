"""The run's folder and what is written into it."""

import json
import shutil
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks.boards import board
from benchmarks.made_up import MIB, leak, process_report
from benchmarks.stress.kills import kill_at_random
from leakwatch import LeakWatch
from leakwatch.analysis.merge import merge
from leakwatch.cli import main
from leakwatch.model.readings import LineStat, ObjectCounts
from leakwatch.outputs.history import HistoryWriter, read_history
from leakwatch.outputs.output import Update
from leakwatch.outputs.report_file import read_report
from leakwatch.outputs.tensorboard.writer import TensorBoardWriter
from leakwatch.probes.ranks import Rank
from leakwatch.process.progress import Progress
from leakwatch.run.publisher import Publisher
from leakwatch.run.session import Session
from leakwatch.support import background
from leakwatch.support.boundary import Boundary
from tests.programs import run, start

RELEASED = Path(__file__).parent / "released"
OWN_LINE = '{"accuracy": 0.93}\n'
FILE_CALLS = {"open", "open_high", "read", "write", "stat", "mkdir", "utime", "replace", "unlink"}
WAITS = """
    import time, leakwatch
    with leakwatch.LeakWatch():
        time.sleep(600)
"""


def made_up(runners=1, seconds=0, **changes):
    parts = [process_report(2 + n, index=n, findings=[leak(**changes)]) for n in range(runners)]
    return replace(merge([process_report(1, "main"), *parts]), started=0, updated=seconds, step=7)


def test_tensorboards_reader_gets_the_scalars_and_the_text(tmp_path):
    report, count = made_up(holder="a.__dict__['```|*']"), ObjectCounts(9, 2, (("<b>/", 2),))
    stats = [LineStat("/app/maze.py", 31, 2 * MIB, 20, MIB, 10)]
    TensorBoardWriter().write(tmp_path, Update(report, 5, count, stats))
    events = board(tmp_path)
    expected = {
        "rss": (5, 500), "rss_diff": (5, 0), "objects/total": (5, 9), "objects/diff/_b_": (5, 2),
        "sites/maze.py:31/live": (5, 50), "workers/env_runner/worst": (5, 400),
        "workers/env_runner_0": (5, 400), "tracemalloc/maze.py:31/bytes_diff_mib": (5, 1),
        "tracemalloc/maze.py:31/blocks": (5, 20),
    }  # fmt: skip
    for tag, point in expected.items():
        assert [(each.step, each.value) for each in events.Scalars(f"leakwatch/{tag}")] == [point]
    (text,) = events.Tensors("leakwatch/diagnosis")[0].tensor_proto.string_val
    assert b"a.__dict__['```|*']" in text
    assert all(line.startswith(b"    ") for line in text.splitlines())


def test_a_thousand_leaking_runners_make_few_tags(tmp_path):
    TensorBoardWriter().write(tmp_path, Update(made_up(runners=1000)))
    assert len(board(tmp_path).Tags()["scalars"]) < 50


def test_a_record_cut_short_loses_only_itself(tmp_path):
    writer = HistoryWriter()
    for seconds in range(3):
        writer.write(tmp_path, Update(made_up(runners=30, seconds=seconds)))
    path = tmp_path / "history.jsonl"
    path.write_bytes(path.read_bytes()[:-20])
    first, _ = read_history(tmp_path)
    assert (first.step, first.processes["main"]["rss_bytes"]) == (7, 500 * MIB)
    assert first.processes["other processes"]["rss_bytes"] == 19 * 500 * MIB


@pytest.mark.parametrize("folder", sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def test_what_a_release_wrote_opens_whole(folder):
    stored = json.loads((folder / "report.json").read_text())

    def contains(new, old):
        if isinstance(old, dict):
            return all(contains(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return len(new) == len(old) and all(map(contains, new, old))
        return new == old

    assert contains(read_report(folder).to_dict(), stored)
    assert len(list(read_history(folder))) == (folder / "history.jsonl").read_text().count("\n") - 1


def test_the_default_folder_is_shared_and_its_path_is_printed_once(caplog):
    for _ in range(2):
        with LeakWatch():
            pass
    folders = list(Path("leakwatch_logs").absolute().iterdir())
    assert [caplog.text.count(f"{folder}\n") for folder in folders] == [1]


def test_a_second_run_keeps_the_firsts_files(tmp_path):
    for steps in (3, 5):
        with LeakWatch(log_dir=tmp_path) as watch:
            watch.step(steps)
        Session.latest.end()  # as the end of the process does
    (aside,) = tmp_path.glob("run-*")
    assert [read_report(folder).step for folder in (aside, tmp_path)] == [3, 5]
    assert [list(read_history(folder))[-1].step for folder in (aside, tmp_path)] == [3, 5]


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("name", ["report.json", "history.jsonl"])
def test_a_strangers_file_with_one_of_our_names_is_left_alone(name, when, tmp_path):
    if when == "before":
        add_own_line(Path(name))
    with LeakWatch(log_dir=tmp_path) as watch:
        if when == "during":
            add_own_line(Path(name))
        watch.step(3)
    assert Path(name).read_text() == OWN_LINE
    (own,) = tmp_path.glob("run-*")
    assert sorted(each.name for each in tmp_path.iterdir()) == [name, own.name]
    steps = [each.step for each in read_history(own)]
    assert (steps[0], steps[-1]) == (0, 3)
    assert json.loads(CliRunner().invoke(main, ["report", ".", "--json"]).stdout)["step"] == 3


def test_the_files_of_an_earlier_release_are_ours():
    shutil.copytree(RELEASED / "format-1", "logs")
    with LeakWatch(log_dir="logs") as watch:
        watch.step(3)
    (aside,) = Path("logs").glob("run-*")
    assert read_report(Path("logs")).step == 3
    assert read_report(aside) == replace(read_report(RELEASED / "format-1"), state="killed")


def test_a_folder_that_is_deleted_is_made_again_with_every_file():
    with LeakWatch(log_dir="logs") as watch:
        Path("logs").rename("deleted")
        watch.step(3)
    assert read_report(Path("logs")).step == list(read_history(Path("logs")))[-1].step == 3
    assert board(Path("logs")).Scalars("leakwatch/rss")[-1].step == 3


def add_own_line(path):
    with open(path, "a" if path.suffix == ".jsonl" else "w") as file:
        file.write(OWN_LINE)


def interrupt(action, at_call, interruption):
    """Acts as another thread would, before that call on a file. False if there are not so many."""
    calls, has_interrupted = count(), False

    def on_event(frame, event, function):
        nonlocal has_interrupted
        is_on_file = event == "c_call" and function.__name__ in FILE_CALLS
        if is_on_file and next(calls) == at_call:
            has_interrupted = True
            interruption()

    sys.setprofile(on_event)
    try:
        action()
    finally:
        sys.setprofile(None)
    return has_interrupted


@pytest.mark.parametrize("rank", [None, Rank(0, 2)], ids=["alone", "as a rank"])
@pytest.mark.parametrize("own_file", [None, "report.json", "history.jsonl"])
def test_the_folder_may_be_deleted_or_written_to_at_any_point_of_a_write(
    own_file, rank, tmp_path, monkeypatch
):
    monkeypatch.setattr(background, "start_thread", lambda function: False)  # so jobs run here
    progress, stats = Progress(True), [LineStat("/app/maze.py", 31, MIB, 1, MIB, 1)]

    def survives_at(call):
        base = tmp_path / str(call)
        publisher = Publisher(base, rank, Boundary())
        publisher.publish(made_up(), progress, None)
        own_path = own_file and publisher.path / own_file

        def write():
            publisher.publish(made_up(seconds=1), progress, None, stats)

        if not interrupt(
            write, call, lambda: add_own_line(own_path) if own_path else shutil.rmtree(base)
        ):
            return False
        publisher.publish(replace(made_up(seconds=2), state="finished", step=9), progress, None)
        folder = publisher.path
        assert read_report(folder).step == list(read_history(folder))[-1].step == 9
        assert board(folder).Scalars("leakwatch/rss")
        assert not own_path or own_path.read_text() == OWN_LINE
        return True

    assert next(call for call in count() if not survives_at(call)) > 20


def test_a_folder_that_a_live_run_holds_is_left_to_it():
    with start(WAITS) as first:
        first.until(bool)
        with LeakWatch(log_dir=first.folder) as second:
            pass
        (own,) = first.folder.glob("run-*")
        assert read_report(own).processes[0].pid == second.report.processes[0].pid
        assert first.report["processes"][0]["pid"] == first.process.pid


@pytest.mark.parametrize(
    "trouble",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))",  # writes come up short, then fail
        "os.environ['LEAKWATCH_LOG_DIR'] = '/proc/leakwatch'",
        "import leakwatch.analysis.leaks.judge as j; j.Judge.review = None",
    ],
    ids=["full disk", "read-only folder", "a fault of ours"],
)
@pytest.mark.fast_clock
def test_trouble_gives_one_warning_and_training_goes_on(trouble):
    source = f"""
        import os, resource, tests.fast_time as time, leakwatch
        {trouble}
        with leakwatch.LeakWatch() as watch:
            for _ in range(60):
                time.sleep(0.1)
                watch.step()
        print("trained")
    """
    output = run(source, _LEAKWATCH_RAISE="").output
    assert output.count("Training goes on") == 1
    assert "trained" in output
    assert "Traceback" not in output


@pytest.mark.parametrize("seed", range(5))
def test_the_files_open_after_a_kill(seed):
    assert kill_at_random(seed) > 0
