"""The scoring of `make bench ARGS=wild`, on made-up reports."""

import json

import pytest

from benchmarks.suite import Result
from benchmarks.wild import peers
from benchmarks.wild.catalog import SETS
from benchmarks.wild.labels import LABELS, Label
from benchmarks.wild.runs import Run
from benchmarks.wild.scoring import false_alarms, label_of, mark_faulty
from benchmarks.wild.suite import advice_cells

CASES = {case.command: case for case in SETS["all"]}
CASE = CASES["pydantic_recursive"]
SCRIPT, LINE = str(CASE.script), min(CASE.lines)[1]
GUILTY, INNOCENT = "/site-packages/guilty/core.py", "/site-packages/innocent/core.py"


def finding(**changes):
    return {
        "verdict": "leak",
        "kind": "native",
        "process": "main",
        "per_second": 1000,
        "sites": [{"file": SCRIPT, "line": LINE}],
        "package": {"name": "Pydantic_Core", "version": CASE.faulty},
        **changes,
    }


def wrong(*findings, truth=1000):
    marks = mark_faulty(CASE, {"findings": list(findings)}, truth)
    return {aspect for aspect, is_right in marks.items() if not is_right}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, set()),
        ({"verdict": "bounded"}, {"found", "line", "package", "rate"}),
        ({"sites": []}, {"line"}),
        ({"sites": [{"file": SCRIPT, "line": 1}, {"file": SCRIPT, "line": LINE}]}, {"line"}),
        ({"sites": [{"file": f"/elsewhere/{CASE.script.name}", "line": LINE}]}, {"line"}),
        ({"sites": [{"file": None, "line": None, "native": "lib.so: grow"}]}, {"line"}),
        ({"package": None}, {"package"}),
        ({"package": {"name": "pydantic", "version": CASE.faulty}}, {"package"}),
        ({"package": {"name": CASE.package, "version": CASE.fixed}}, {"package"}),
        ({"package": {"name": CASE.package, "version": f"{CASE.faulty}+cpu"}}, set()),
        ({"per_second": 1240}, set()),
        ({"per_second": 1260}, {"rate"}),
        ({"per_second": 740}, {"rate"}),
        ({"kind": "processes"}, {"rate"}),
        ({"kind": "processes", "per_second": 0.5, "bytes_per_second": 900}, set()),
    ],
)
def test_each_aspect_of_a_finding_is_marked(changes, expected):
    assert wrong(finding(**changes)) == expected


def test_a_right_second_finding_does_not_make_up_for_the_first():
    assert wrong(finding(sites=[], package=None), finding()) == {"line", "package"}


def test_no_rate_is_right_if_nothing_grew():
    assert wrong(finding(per_second=0), truth=0) == {"rate"}


def test_a_withdrawn_alarm_still_counts():
    calm, bounded = {"findings": []}, {"findings": [finding(verdict="bounded")]}
    assert not false_alarms([calm, bounded], "leakwatch: watching\nleakwatch: stable\n")
    assert false_alarms([calm, {"findings": [finding()]}, calm], "") == ["native in main"]
    assert false_alarms([calm], "leakwatch: suspected leak in main\n")


def test_a_label_holds_only_for_the_text_that_was_judged():
    labels = [Label("Close it.", False, "It is closed."), Label("Upgrade.", True, "That is it.")]
    assert label_of("Upgrade.", labels) is labels[1]
    assert label_of("Upgrade it.", labels) is None


def test_the_outside_rates_leave_out_the_warm_up():
    steps = [0] * 10 + list(range(0, 510, 10))
    output = "".join(f"pace: step {step} at {100 + at}.0\n" for at, step in enumerate(steps))
    curve = [(100 + at, 10**6 * min(at, 10) + 500 * step) for at, step in enumerate(steps)]
    run = Run(output, curve)
    assert (run.steps_per_second, run.bytes_per_second) == (10, 5000)


@pytest.mark.parametrize(
    ("inner", "functions", "names_it"),
    [
        ([GUILTY, INNOCENT], (), True),
        ([json.__file__, "<frozen abc>", GUILTY], (), True),
        ([INNOCENT, GUILTY], (), False),
        ([], ("malloc", "guilty::grow(int)"), True),
        ([], ("malloc",), False),
    ],
)
def test_a_peer_names_the_package_by_a_frame(inner, functions, names_it):
    stack = [*((file, 1) for file in inner), (SCRIPT, LINE), (SCRIPT, 1)]
    marks = peers.mark(CASE, [peers.Growth(10, stack, functions)], {GUILTY}, {"guilty::grow"})
    assert marks == {"line": True, "package": names_it}


def test_a_peer_is_read_at_its_largest_growth():
    right, other = peers.Growth(10, [(GUILTY, 1), (SCRIPT, LINE)]), peers.Growth(15, [(SCRIPT, 1)])
    for growths, is_right in (([], False), ([right, other], False), ([right, right, other], True)):
        assert peers.mark(CASE, growths, {GUILTY}, set()) == {"line": is_right, "package": is_right}


def test_unlabelled_advice_is_counted_apart():
    results = [Result(values={"advice": label}) for label in (True, False, None)]
    assert advice_cells(results) == {"leakwatch": "1 of 2; 1 unlabelled"}


def test_each_case_has_its_own_name_and_a_right_line():
    assert len(CASES) == len(SETS["all"])
    assert [name for name, case in CASES.items() if not case.lines] == []
    assert LABELS.keys() <= CASES.keys()
