"""Recorded runs of the scenarios and of other people's programs, judged again."""

import pytest

from benchmarks import simulate
from benchmarks.accuracy import name_of, with_twin
from benchmarks.catalog import CASES, GROUPS
from benchmarks.recording import pack, replay
from benchmarks.recordings import FIELD, FOLDER, conclusions, stored_conclusions
from tests.programs import start

HOLDERS = {
    "planted-timm_workers": "sample_cache",
    "planted-torchrl_ppo": "VALUE_LOSSES",
    "planted-ultralytics_detect": "previews",
}


def verdicts(lines):
    return [line.split()[2].rstrip(";") for line in lines]


@pytest.mark.parametrize("group", sorted(FOLDER.iterdir()), ids=lambda group: group.name)
def test_each_recording_gets_the_conclusions_that_are_stored(group):
    found = {path.stem: conclusions(path) for path in group.glob("*.xz")}
    assert found == stored_conclusions(group)


def test_by_those_a_healthy_program_never_has_a_leak_and_a_planted_one_has_its_holder():
    for name, lines in stored_conclusions(FIELD).items():
        if name in HOLDERS:
            assert lines[-1].count(" leak, ") == 1, name
            assert HOLDERS[name] in lines[-1]
        else:
            assert "leak" not in verdicts(lines), name
            assert {"stable", "bounded"} & set(verdicts(lines)[-2:]), name


def test_by_those_a_scenario_leaks_and_its_twin_does_not():
    leaks = {
        name_of(each).replace(" ", "-"): each.verdict == "leak"
        for scenario in CASES.values()
        for each in with_twin(scenario)
    }
    for group in (each for each in FOLDER.iterdir() if each.name in GROUPS):
        for name, lines in stored_conclusions(group).items():
            if name in leaks:  # and is no ".other" process of a run
                assert (verdicts(lines)[-1] == "leak") == leaks[name], name


@pytest.mark.fast_clock
def test_a_run_that_is_judged_again_gets_the_same_answer(tmp_path):
    recorded = tmp_path / "recorded"
    with start(
        CASES["episode_dict"].script, "--seconds=600", _LEAKWATCH_RECORD=str(recorded)
    ) as run:
        (live,) = run.until_leak()["findings"]
    pack(next(recorded.iterdir()), tmp_path / "packed.xz", keep_code=False)
    *_, (_, judge) = replay(tmp_path / "packed.xz")
    assert [(f.holder, f.sites[0].line) for f in judge.findings] == [
        (live["holder"], live["sites"][0]["line"])
    ]


@pytest.mark.slow
def test_made_up_runs_of_their_shape_raise_no_alarm_and_get_true_bounds():
    assert [simulate.healthy(seed, hours=0.1) for seed in range(20)] == [(0, 0)] * 20
    for trial in (simulate.bounds, simulate.forecasts):
        marks = [mark for seed in range(20) for mark in trial(seed)]
        assert sum(marks) >= 0.9 * len(marks) > 20
