"""`leakwatch compare` on real runs, each with its unchanged twin, and what runs store for it."""

import json
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks.catalog import RUN
from leakwatch.analysis.oom.peaks import breakdown_of
from leakwatch.analysis.roster import Departed
from leakwatch.cli import main
from leakwatch.model.flight import Record, RecordedLine
from leakwatch.model.readings import MIB
from leakwatch.probes import assignments
from leakwatch.report import Report, Site, Use, Vitals
from tests.core.test_compare import worker
from tests.programs import run, write


def run_twice_and_changed(source, **how):
    """The changed one is a renamed file in another folder, and its lines are one further down."""
    source = textwrap.dedent(source)
    for name in ("a", "twin", "b"):
        Path(name).mkdir()
        text = "\n" + source.replace("# B: ", "") if name == "b" else source
        run(write(text, f"{name}/{name}_train.py"), folder=f"{name}/logs", **how)
    assert compared("a", "twin")[0] == 0
    status, found = compared("a", "b")
    assert status == 1
    return found


def compared(*folders):
    result = CliRunner().invoke(main, ["compare", *folders, "--fail-over", "5%", "--json"])
    print(result.stdout)
    return result.exit_code, json.loads(result.stdout)


def named(found, process):
    (peak,) = (it for it in found["peaks"] if it["process"] == process and it["fails"])
    changes = (it for it in peak["changes"] if it["site"])
    return {it["site"]["source"]: round(it["growth"] / MIB / 20) * 20 for it in changes}


def test_lines_are_named_that_stay_that_pass_and_that_ran_in_brief_workers():
    source = """
        import multiprocessing, time
        def load():
            # B: cache = b"w" * 60 * 2**20; time.sleep(0.3)
            pass
        def evaluate(scores):
            time.sleep(0.3)
        def main():
            for _ in range(2):
                workers = [multiprocessing.get_context("fork").Process(target=load) for _ in "ab"]
                [it.start() for it in workers], [it.join() for it in workers]
            data = b"d" * 200 * 2**20
            # B: copy = b"c" * 40 * 2**20
            # B: evaluate(b"t" * 80 * 2**20)
            time.sleep(0.3)
        main()
    """
    found = run_twice_and_changed(source, launcher=RUN)
    assert named(found, "main") == {
        'copy = b"c" * 40 * 2**20': 40,
        'evaluate(b"t" * 80 * 2**20)': 80,
    }
    assert named(found, "worker") == {'cache = b"w" * 60 * 2**20; time.sleep(0.3)': 60}
    assert named(found, "the whole job")['cache = b"w" * 60 * 2**20; time.sleep(0.3)'] == 120


def test_data_from_before_the_watch_is_named_by_the_line_that_assigns_it():
    source = """
        import multiprocessing, threading, time
        from leakwatch import LeakWatch
        def serve(is_ready):
            # B: world = b"w" * 60 * 2**20
            is_ready.set()
            threading.Timer(1000, print).start()  # a process with threads is entered
            while [[] for _ in range(1000)]:
                time.sleep(0.05)
        class Images:
            def __init__(self):
                self.pixels = b"p" * 200 * 2**20
        def main():
            fork = multiprocessing.get_context("fork")
            fork.Process(target=serve, args=[is_ready := fork.Event()], daemon=True).start()
            is_ready.wait()
            images = Images()
            # B: labels = b"l" * 40 * 2**20
            with LeakWatch() as watch:
                for _ in range(10):
                    watch.step()
                while [it.watched for it in watch.report.processes] != ["inside"] * 2:
                    time.sleep(0.05)
        main()
    """
    found = run_twice_and_changed(source)
    assert named(found, "main") == {'labels = b"l" * 40 * 2**20': 40}
    assert named(found, "worker") == {'world = b"w" * 60 * 2**20': 60}
    levels = {it["process"]: it for it in found["levels"]}
    assert levels["main"]["changes"][0]["holder"] == "labels (local of main)"
    usage = json.loads(Path("a/logs/report.json").read_text())["usage"][0]
    assert usage["uses"][0]["assigned_at"]["source"].startswith("self.pixels =")


@pytest.mark.fast_clock
def test_a_new_leak_fails_and_an_old_one_does_not():
    source = """
        import os, sys, tests.fast_time as time
        from leakwatch import LeakWatch
        kept, is_leaky = [], sys.argv[1] == "leak"
        with LeakWatch() as watch:
            while watch.report.verdict != sys.argv[1]:
                kept.append(os.urandom(40_000 * is_leaky))
                time.sleep(0.02)
                watch.step()
    """
    for name, verdict, shift in (("a", "stable", 0), ("b", "leak", 0), ("c", "leak", 5)):
        stored = run(write("\n" * shift + source, f"{name}.py"), verdict, folder=name).report
        # Each ran until it had its verdict, however many steps that took.
        Path(name, "report.json").write_text(json.dumps({**stored, "step": 1000}))
    assert [it["state"] for it in compared("a", "b")[1]["leaks"]] == ["new"]
    assert [it["state"] for it in compared("b", "c")[1]["leaks"]] == ["both"]


ASSIGNING = """
class Env:
    def __init__(self):
        self.observations = []
class Base:
    def __init__(self):
        self.table = load()
class Derived(Base):
    pass
def main():
    agent = Agent(
        observations=1000,
    )
    first, second = load()
    twice = load()
    twice = twice.copy()
    later = None
    later = load()
def other():
    first = 1
first = Derived()
"""
MAIN, MODULE = ("main()", "frame"), ("__main__", "module")


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ([MAIN, (".first", "list")], "first, second = load()"),
        ([MODULE, (".first", "list")], "first = Derived()"),
        ([MODULE, (".first", "Derived"), (".table", "list")], "self.table = load()"),
        ([MAIN, (".agent", "Agent"), (".observations", "list")], "agent = Agent("),
        ([MAIN, (".later", "list")], "later = load()"),
        ([MAIN, (".twice", "list")], None),
        ([MAIN, (".unknown", "list")], None),
    ],
)
def test_a_holder_gets_a_line_only_if_just_one_assigns_to_it(path, source, monkeypatch):
    monkeypatch.setattr(assignments, "users_files", lambda _: [str(write(ASSIGNING))])
    (use,) = assignments.Assignments().added_to([Use(1, holder="it")], {"it": path})
    assert (use.assigned_at and use.assigned_at.source) == source


@pytest.mark.parametrize(("age", "expected_mib"), [(0.01, 60), (30, 10)])
def test_pages_that_the_last_record_missed_go_only_to_a_block_that_was_new(age, expected_mib):
    block = RecordedLine(Site("a.py", 1, "f"), 10 * MIB, 500 * MIB, time=100 - age)
    record = Record(1, 100, 300 * MIB, 250 * MIB, lines=[block])
    (site,) = breakdown_of(350 * MIB, record, Vitals(0, 0, file_bytes=50 * MIB)).lines
    assert site.bytes == expected_mib * MIB


def test_of_workers_that_replace_each_other_the_highest_is_kept():
    departed = Departed()
    for pid, own in enumerate((2, 50, 3, 48, 2), 1):
        process, peak = worker(pid=pid, own=own)
        departed.add(Report(processes=(replace(process, alive=True),), peaks=(peak,)))
    assert [it.processes[0].pid for it in departed.snapshots] == [4]
