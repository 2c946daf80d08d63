"""malloc is not asked for its figures where the answer would stall training."""

import pytest

from leakwatch.process.monitor import Monitor
from leakwatch.process.progress import Progress
from leakwatch.support.boundary import Boundary
from tests.programs import run


@pytest.mark.parametrize("has_holes", [True, False])
@pytest.mark.fast_clock
def test_a_heap_full_of_holes_is_not_asked_and_its_leak_is_still_found(has_holes):
    program = run(f"""
        import os, tests.fast_time as time, leakwatch
        records, kept = [b"x" * (600 + number % 64) for number in range(1_400_000)], []
        if {has_holes}:
            del records[::2]
        with leakwatch.LeakWatch() as watch:
            while watch.report.verdict != "leak":
                kept.append(os.urandom(40_000)), watch.step(), time.sleep(0.02)
    """)
    (finding,) = program.report["findings"]
    assert (finding["holder"], finding["sites"][0]["line"]) == ("kept", 8)
    assert any("free blocks" in note for note in program.report["notes"]) == has_holes


@pytest.mark.parametrize("has_holes", [True, False])
def test_among_holes_no_reading_is_left_to_the_training_thread(has_holes, monkeypatch):
    monkeypatch.setattr("leakwatch.probes.vitals.is_malloc_slow_to_read", lambda: has_holes)
    monitor = Monitor(Progress(), Boundary(), is_main=False)
    monitor.tick()
    assert (monitor.progress.request_reading is None) == has_holes
