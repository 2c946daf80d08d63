"""A leak comes back with the work: short runs are judged by their steps, and other work says nothing."""

import pytest

from benchmarks.made_up import MIB, STEPS_PER_SECOND, Run, slope, teeth

TRAINING, EVALUATION = 1, 2


def evaluated_from(seconds, run):
    run.work = lambda now: TRAINING if now < seconds else EVALUATION
    return run


@pytest.mark.parametrize("seed", range(5))
def test_ten_seconds_of_steps_that_each_keep_memory_are_a_suspected_leak(seed):
    run = Run({"step": slope(4 * MIB)}, seed=seed).until(10)
    assert run.judge.verdict == "undecided"
    (finding,) = run.end().judge.findings
    assert (run.judge.verdict, finding.confidence) == ("leak", "suspected")
    assert finding.sites[0].function == "step"
    assert finding.per_step == pytest.approx(4 * MIB / STEPS_PER_SECOND, rel=0.1)


@pytest.mark.parametrize(
    "held",
    [slope(0), slope(20 * MIB, end=2), teeth(40 * MIB, 0.9), lambda now: 40 * MIB * (1 - 0.5**now)],
    ids=["level", "warm-up", "rollouts", "settling"],
)
@pytest.mark.parametrize("seed", range(5))
def test_ten_healthy_seconds_are_no_leak_and_do_not_end_rising(held, seed):
    judge = Run({"step": held}, seed=seed).until(10).end().judge
    assert (judge.findings, judge.is_rising) == ([], False)


def test_a_few_dozen_steps_may_be_warm_up_but_the_run_has_ended_rising():
    run = Run({"step": slope(4 * MIB)})
    run.steps = lambda now: 1 + 5 * now
    judge = run.until(10).end().judge
    assert (judge.verdict, judge.findings, judge.is_rising) == ("undecided", [], True)


@pytest.mark.parametrize(("evaluation", "verdict"), [(10, "leak"), (30, "stable")])
def test_a_short_leak_outlasts_an_evaluation_but_not_more_of_the_same_work(evaluation, verdict):
    run = evaluated_from(evaluation, Run({"step": slope(4 * MIB, end=10)}))
    assert run.until(30).end().judge.verdict == verdict


@pytest.mark.parametrize(("evaluation", "verdict"), [(40, "leak"), (200, "bounded")])
def test_level_memory_bounds_a_leak_only_under_the_same_work(evaluation, verdict):
    run = evaluated_from(evaluation, Run({"step": slope(MIB, end=40)}))
    (found,) = run.until(39).judge.findings
    (finding,) = run.until(200).end().judge.findings
    assert found.verdict == "leak"
    assert (run.judge.verdict, finding.id, finding.active) == (verdict, found.id, False)


@pytest.mark.parametrize(("evaluation", "verdict"), [(40, "leak"), (200, "stable")])
def test_memory_that_is_given_back_withdraws_a_leak_only_under_the_same_work(evaluation, verdict):
    run = evaluated_from(evaluation, Run({"step": lambda now: MIB * now * (now < 40)}))
    assert run.until(39).judge.verdict == "leak"
    assert run.until(120).end().judge.verdict == verdict


def test_training_that_goes_on_level_after_an_evaluation_is_bounded():
    run = Run({"step": slope(MIB, end=40)})
    run.work = lambda now: EVALUATION if 40 < now < 120 else TRAINING
    assert [run.until(seconds).judge.verdict for seconds in (119, 200)] == ["leak", "bounded"]
