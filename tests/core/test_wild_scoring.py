"""The scoring of `make bench ARGS=wild`, on made-up reports."""

import json
import re
from dataclasses import replace

import pytest

from benchmarks.suite import Result
from benchmarks.wild import advice, peers, runs
from benchmarks.wild.catalog import ALL
from benchmarks.wild.runs import Run
from benchmarks.wild.scoring import (
    blames_a_package,
    false_alarms,
    is_false_all_clear,
    mark_faulty,
)
from benchmarks.wild.suite import advice_cells

CASES = {case.command: case for case in ALL}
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


def wrong(*findings, truth=1000, case=CASE):
    marks = mark_faulty(case, {"findings": list(findings)}, truth)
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


def test_what_the_program_keeps_has_its_holder_and_no_package():
    case = replace(CASE, is_users_fault=True, holders=("results", "scores"))
    assert wrong(finding(package=None, holder="main.results"), case=case) == set()
    assert wrong(finding(holder="main.scores"), case=case) == {"package"}
    assert wrong(finding(package=None, holder=None), case=case) == {"holder"}
    assert wrong(case=case) == {"found", "line", "package", "rate", "holder"}


@pytest.mark.parametrize(
    ("changes", "is_blamed"),
    [
        ({}, True),
        ({"verdict": "bounded"}, True),
        ({"package": None, "fix": "Upgrade each of those."}, True),
        ({"package": None, "fix": "Collect; or upgrade it."}, True),
        ({"package": None, "fix": "Keep less."}, False),
        ({"package": None, "fix": None}, False),
    ],
)
def test_any_finding_can_blame_a_package(changes, is_blamed):
    assert blames_a_package({"findings": [finding(package=None), finding(**changes)]}) == is_blamed


@pytest.mark.parametrize(
    ("mib_at", "is_rising"),
    [
        (lambda at: at / 2, True),
        (lambda at: at / 2 + at % 4 * 20, True),
        (lambda at: at % 4 * 20, False),
        (lambda at: min(at, 38), False),
        (lambda at: at if at < 55 else 0, False),
    ],
    ids=["steady", "rising saw-tooth", "level saw-tooth", "levels off", "falls back"],
)
def test_an_all_clear_is_false_only_while_the_kernels_figure_rises(mib_at, is_rising):
    output = "".join(f"pace: step {at} at {100 + at}.0\n" for at in range(61))
    run = Run(output, [(100 + at, 2**20 * mib_at(at)) for at in range(61)])
    verdicts = ("leak", "undecided", "bounded", "stable")
    false = [it for it in verdicts if is_false_all_clear({"verdict": it}, run.kept_rising)]
    assert false == (["bounded", "stable"] if is_rising else [])


def test_a_withdrawn_alarm_still_counts():
    calm, bounded = {"findings": []}, {"findings": [finding(verdict="bounded")]}
    assert not false_alarms([calm, bounded], "leakwatch: watching\nleakwatch: stable\n")
    assert false_alarms([calm, {"findings": [finding()]}, calm], "") == ["native in main"]
    assert false_alarms([calm], "leakwatch: suspected leak in main\n")


def growing(bytes_per_step, steps_per_second=10):
    output = "".join(f"pace: step {at * steps_per_second} at {100 + at}.0\n" for at in range(21))
    return Run(output, [(100 + at, at * steps_per_second * bytes_per_step) for at in range(21)])


@pytest.mark.parametrize(
    ("faulty", "changed", "has_ended"),
    [
        (growing(1000), growing(190), True),
        (growing(1000), growing(210), False),
        (growing(1000), growing(1000, steps_per_second=1), False),
        (growing(1000), growing(0, steps_per_second=0), False),
        (growing(0), growing(-1), False),
    ],
    ids=["under a fifth", "over a fifth", "only slower", "stalled", "nothing grew"],
)
def test_growth_has_ended_if_little_is_left_for_each_step(faulty, changed, has_ended):
    assert advice.has_ended(faulty, changed) == has_ended


@pytest.mark.parametrize(
    ("name", "fix", "tried", "why"),
    [
        ("pydantic_recursive", "Upgrade pydantic_core from 2.14.5.", ["fixed"], None),
        ("pydantic_recursive", "Upgrade numpy from 2.4.0.", [], "no change is known"),
        ("lxml_titles", "Upgrade lxml from 6.2.1.", [], "no change is known"),
        ("lxml_titles", None, [], "no advice"),
        ("lxml_titles", "Cap it.", ["cap"], "still grows"),
        ("pettingzoo_waterworld", "Empty `WaterworldBase.handlers`.", ["empty"], "it fails"),
        (
            "pettingzoo_waterworld",
            "Empty `WaterworldBase.handlers`, or remake its owner.",
            ["empty", "remake"],
            None,
        ),
    ],
)
def test_only_what_the_advice_says_is_tried(name, fix, tried, why, monkeypatch, tmp_path):
    started = []

    def bare(case, folder, is_fixed, branch):
        started.append("fixed" if is_fixed else branch)
        if branch == "empty":
            raise runs.RunFailed
        return growing(1000 if branch == "cap" else 0)

    monkeypatch.setattr(runs, "bare", bare)
    reason = advice.why_missed(CASES[name], fix, growing(1000), tmp_path)
    assert started == tried
    assert why in reason if why else reason is None


def test_each_change_has_its_branch_in_the_program():
    for name, changes in advice.CHANGES.items():
        source = CASES[name].script.read_text()
        for change in changes:
            assert re.search(
                f'ADVISED [=!]= "{change.branch}"' if change.branch else "FIXED", source
            )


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


def test_missed_advice_is_listed_with_its_reason():
    reasons = {"one faulty": None, "other faulty": "no advice"}
    results = [Result(values={"advice missed": why}, case=name) for name, why in reasons.items()]
    assert advice_cells(results) == {"leakwatch": "1 of 2 `other`: no advice"}


def test_each_case_has_its_own_name_and_a_right_line():
    assert len(CASES) == len(ALL)
    assert [name for name, case in CASES.items() if not case.lines] == []
