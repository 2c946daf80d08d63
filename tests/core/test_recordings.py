"""Real programs' runs, as `make bench ARGS=field` recorded them, judged again."""

import pytest

from benchmarks import simulate
from benchmarks.catalog import CASES
from benchmarks.recording import pack, replay
from benchmarks.recordings import FOLDER
from tests.programs import start

FIELD = FOLDER / "field"
HOLDERS = {
    "planted-timm_workers": "sample_cache",
    "planted-torchrl_ppo": "VALUE_LOSSES",
    "planted-ultralytics_detect": "previews",
}


@pytest.mark.parametrize("path", sorted(FIELD.glob("healthy-*")), ids=lambda p: p.name)
def test_a_healthy_program_never_has_a_leak(path):
    verdicts = [judge.verdict for _, judge in replay(path)]
    assert "leak" not in verdicts
    assert verdicts[-3] in ("stable", "bounded")


@pytest.mark.parametrize("name", HOLDERS)
def test_a_planted_leak_is_found_with_its_holder(name):
    *_, (_, judge) = replay(FIELD / f"{name}.xz")
    (leak,) = (each for each in judge.findings if each.verdict == "leak")
    assert HOLDERS[name] in leak.holder


def test_a_run_that_is_judged_again_gets_the_same_answer(tmp_path):
    recorded = tmp_path / "recorded"
    with start(
        CASES["episode_dict"].script, "--seconds=600", _LEAKWATCH_RECORD=str(recorded)
    ) as run:
        (live,) = run.until_leak()["findings"]
    pack(next(recorded.iterdir()), tmp_path / "packed.xz")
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
