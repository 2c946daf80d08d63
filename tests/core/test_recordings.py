"""Readings recorded from real runs, by `benchmarks.recording`, judged again."""

from pathlib import Path

import pytest

from benchmarks.recording import replay
from leakwatch.analysis.judge import Judge
from leakwatch.readings import Inspection

RECORDINGS = sorted((Path(__file__).parent / "recordings").iterdir())


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name)
def test_only_a_leaking_run_is_ever_called_one(path):
    judge, verdicts = Judge(trace_at_once=True), set()
    judge.counts_steps = True
    for reading in replay(path):
        judge.add(reading)
        for suspect in judge.review():
            judge.conclude(suspect, Inspection())
        verdicts.add(judge.verdict)
    assert ("leak" in verdicts) == path.name.startswith("leaking")
    assert judge.verdict != "undecided"
