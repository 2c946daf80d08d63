"""The field benchmark's marks, on made-up reports and curves."""

import pytest

from benchmarks.field.scoring import mark_healthy, mark_planted
from benchmarks.field.truth import floor_bytes_per_second

FOLDER = "leakwatch: watching; report and TensorBoard events in logs\n"
CLOSING = "leakwatch: stable: no leak faster than 1 MiB/min\n"
STABLE = {"verdict": "stable", "findings": []}
LEAK = {
    "verdict": "leak",
    "sites": [{"file": "train.py", "line": 7}],
    "holder": "Agent.history",
    "per_second": 110.0,
}


def leaking(*findings):
    return {"verdict": "leak", "findings": list(findings)}


def wrong(marks):
    return {aspect for aspect, is_right in marks.items() if not is_right}


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (FOLDER + CLOSING, set()),
        (f"\r 40%|####  | 4/10{FOLDER}\r 50%{CLOSING}", set()),
        (f"INFO:leakwatch:{FOLDER}12:00 leakwatch: {CLOSING}", set()),
        (f'{FOLDER}  File "/lib/leakwatch/sb3.py", line 3\n{CLOSING}', set()),
        (FOLDER, {"two lines"}),
        ("", {"two lines"}),
        (f"{FOLDER}leakwatch: this run will not fit\n", {"no alarm"}),
        (f"{FOLDER}leakwatch: this run will not fit\n{CLOSING}", {"no alarm", "two lines"}),
    ],
)
def test_a_healthy_run_has_two_calm_lines(output, expected):
    assert wrong(mark_healthy(STABLE, [STABLE], output)) == expected


def test_a_withdrawn_leak_still_counts():
    assert wrong(mark_healthy(STABLE, [leaking(LEAK), STABLE], FOLDER + CLOSING)) == {"no leak"}


def test_no_answer_is_not_a_right_one():
    undecided = {**STABLE, "verdict": "undecided"}
    assert wrong(mark_healthy(undecided, [undecided], FOLDER + CLOSING)) == {"verdict"}
    assert wrong(mark_healthy(None, [], FOLDER + CLOSING)) == {"report", "verdict"}
    assert not any(mark_planted(None, "train.py", 7, "history", 100.0).values())


@pytest.mark.parametrize(
    ("findings", "expected"),
    [
        ([LEAK], set()),
        ([LEAK, {**LEAK, "verdict": "bounded"}], set()),
        ([{**LEAK, "sites": [{"file": "train.py", "line": 8}, *LEAK["sites"]]}], {"line"}),
        ([{**LEAK, "sites": []}], {"line"}),
        ([{**LEAK, "holder": None}], {"holder"}),
        ([{**LEAK, "per_second": 126.0}], {"rate"}),
        ([{**LEAK, "per_second": None}], {"rate"}),
        ([{**LEAK, "sites": [], "holder": None}, LEAK], {"one leak"}),
        ([], {"found", "line", "holder", "rate", "one leak"}),
    ],
)
def test_each_aspect_of_a_planted_leak_is_marked_apart(findings, expected):
    assert wrong(mark_planted(leaking(*findings), "train.py", 7, "history", 100.0)) == expected


@pytest.mark.parametrize("slope", [0, 1000])
def test_the_floor_passes_over_warm_up_and_saw_teeth(slope):
    curve = [(at, slope * at + 10**6 * (min(at, 50) + at % 7)) for at in range(-20, 181)]
    assert floor_bytes_per_second(curve, 180) == pytest.approx(slope)
