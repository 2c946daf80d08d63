"""A boosted model is meant to grow. One that is lost, or kept with its like, is a leak."""

import logging
from dataclasses import replace

import pytest

from benchmarks.made_up import MIB, Run, inspection_of, line, process_report, slope
from leakwatch.analysis.merge import merge
from leakwatch.model.readings import Blocks, Holder
from leakwatch.outputs.console import Console
from leakwatch.report import Frame

LINE = line("fit")
ROUNDS = {
    "lightgbm": ("basic.py", "update"),
    "xgboost": ("core.py", "update"),
    "catboost": ("core.py", "_train"),
}
BOOSTER = Holder("booster", "Booster", shares={LINE: MIB}, is_native_container=True)
MODELS = Holder("models", "list", shares={LINE: MIB}, grew=True, owns_native=True)

each_library = pytest.mark.parametrize("library", ROUNDS)


def boosting(library, *holders, end=float("inf"), **scanned):
    file, function = ROUNDS.get(library, ("core.py", "update"))
    run = Run({"fit": slope(2 * MIB, end=end)})
    run.inspection = replace(
        inspection_of([LINE]),
        blocks={LINE: Blocks(native_bytes=MIB, **scanned)},
        frames={LINE: frozenset([Frame(f"/site-packages/{library}/{file}", 1, function)])},
        holders=holders,
    )
    return run


@each_library
@pytest.mark.parametrize("holders", [(), (BOOSTER,)], ids=["unheld", "held"])
def test_a_model_that_gains_trees_is_undecided_and_no_leak(library, holders):
    run = boosting(library, *holders)
    assert {run.until(seconds).judge.verdict for seconds in range(0, 90, 2)} == {"undecided"}
    (finding,) = run.judge.findings
    assert (finding.verdict, finding.kind, finding.package) == ("undecided", "filling", None)
    assert "as it is meant to" in finding.cause


@pytest.mark.parametrize(("library", "alarms"), [("lightgbm", 0), ("solver", 1)])
def test_the_same_growth_is_an_alarm_only_in_another_library(library, alarms):
    judge, levels = boosting(library, BOOSTER).until(40).judge, []
    part = process_report(1, "main", findings=map(vars, judge.findings), verdict=judge.verdict)
    Console(lambda level, _: levels.append(level)).update(merge([part]), 0)
    assert levels.count(logging.WARNING) == alarms


@each_library
def test_models_that_no_pointer_leads_to_are_a_leak(library):
    (finding,) = boosting(library, lost_bytes=MIB).until(30).judge.findings
    assert (finding.verdict, finding.lost) == ("leak", True)


@each_library
def test_models_that_are_kept_in_a_list_are_a_leak(library):
    (finding,) = boosting(library, MODELS).until(30).judge.findings
    assert (finding.verdict, finding.holder, finding.package) == ("leak", "models", None)
