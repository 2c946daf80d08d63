"""The comparison behind `make bench ARGS=harmless` can tell a harmful watch from a harmless one."""

import gc
import sys
import threading
import time

import pytest

from benchmarks.harmless import forced, lifetimes
from benchmarks.harmless.comparison import check, compare
from benchmarks.harmless.plan import EVERY_WAY, Suite
from benchmarks.harmless.runners import TOO_SLOW


def test_a_made_up_program_logs_the_same_each_time_unless_its_locals_are_held():
    bare = {seed: (lifetimes.log_of(seed), "") for seed in range(3)}
    assert list(compare(bare, {seed: (lifetimes.log_of(seed), "") for seed in bare})) == []
    is_done, program = threading.Event(), threading.get_ident()

    def hold_locals():
        while not is_done.is_set():
            held = [dict(sys._current_frames()[program].f_back.f_locals)]
            time.sleep(0.005)
            held.clear()

    thread = threading.Thread(target=hold_locals)
    thread.start()
    try:
        harmed = {seed: (lifetimes.log_of(seed), "") for seed in bare}
    finally:
        is_done.set(), thread.join(), gc.collect()
    assert list(compare(bare, harmed))


def test_a_test_that_is_changed_or_never_reached_differs():
    bare = {"same": ("failed", ""), "changed": ("passed", ""), "after a crash": ("passed", "")}
    watched = {"same": ("failed", "otherwise"), "changed": ("failed", "")}
    assert [test for test, _ in compare(bare, watched)] == ["changed", "after a crash"]


def test_a_test_that_fails_bare_or_only_runs_out_of_time_is_no_evidence():
    bare = {"flaky": ("failed", ""), "slow bare": (TOO_SLOW, ""), "slow watched": ("passed", "")}
    watched = {"flaky": ("passed", ""), "slow bare": ("passed", ""), "slow watched": (TOO_SLOW, "")}
    assert list(compare(bare, watched)) == []


@pytest.mark.parametrize("kind", ["unittest", "pytest", "script"])
def test_a_suite_that_cannot_be_loaded_does_not_pass_for_unchanged(kind, tmp_path):
    assert check(Suite(kind, "no_such_module"), tmp_path) == {"broken": 1}


def test_a_watch_that_never_runs_does_not_pass_for_harmless(monkeypatch):
    monkeypatch.setenv("LEAKWATCH_ENABLED", "0")
    monkeypatch.setattr(forced, "LONGEST_START_SECONDS", 0.1)
    with pytest.raises(SystemExit, match="no copy of the heap"), forced.forced_watch():
        pass


@pytest.mark.parametrize("way", EVERY_WAY)
def test_the_forced_watch_copies_the_heap_and_changes_no_lifetime(way, tmp_path):
    counts = check(Suite("lifetimes", "1000-1004", (way,)), tmp_path)
    assert (counts["tests"], counts["changed"]) == (4, 0)
    assert counts["copies"] > 0
