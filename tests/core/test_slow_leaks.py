"""Leaks that take days to kill a run, under the ups and downs of recorded training."""

import random

import pytest

from benchmarks import simulate
from benchmarks.made_up import MIB, Run, slope, stairs


def leaks(run):
    return [each for each in run.judge.findings if each.verdict == "leak"]


def six_epochs(seed, epoch_seconds, kept_bytes, evaluation_bytes):
    """Each epoch ends with an evaluation, which needs memory for a while."""
    run = simulate.made_up(
        random.Random(seed),
        leak=stairs(kept_bytes / epoch_seconds, epoch_seconds),
        evaluate=lambda now: evaluation_bytes * (now % epoch_seconds > 0.9 * epoch_seconds),
    )
    return run.until(6 * epoch_seconds + min(0.9 * epoch_seconds, 60))


EPOCHS = pytest.mark.parametrize(
    ("seed", "epoch_seconds", "kept_mib", "evaluation_mib"),
    [(0, 20, 10, 0), (1, 30, 100, 600), (2, 45, 20, 100), (3, 60, 8, 600), (4, 150, 40, 100)],
)


@EPOCHS
def test_a_leak_once_an_epoch_has_its_line_and_rate_by_its_sixth_time(
    seed, epoch_seconds, kept_mib, evaluation_mib
):
    (finding,) = leaks(six_epochs(seed, epoch_seconds, kept_mib * MIB, evaluation_mib * MIB))
    assert finding.sites[0].function == "leak"
    assert finding.per_second == pytest.approx(kept_mib * MIB / epoch_seconds, rel=0.25)


@EPOCHS
def test_the_same_epochs_are_no_leak_if_they_keep_nothing(
    seed, epoch_seconds, kept_mib, evaluation_mib
):
    run = six_epochs(seed, epoch_seconds, 0, evaluation_mib * MIB)
    assert (run.first_leak, run.judge.verdict) == (None, "stable")


@pytest.mark.parametrize("seed", range(3))
def test_a_smooth_two_mebibytes_a_minute_is_found_within_ten_minutes(seed):
    (finding,) = leaks(Run({"leak": slope(2 * MIB / 60)}, seed=seed).until(600))
    assert finding.sites[0].function == "leak"
    assert finding.per_second == pytest.approx(2 * MIB / 60, rel=0.25)


@pytest.mark.parametrize("seed", range(3))
def test_a_cache_that_fills_as_slowly_for_two_minutes_is_stable(seed):
    run = Run({"cache": slope(2 * MIB / 60, end=120)}, seed=seed).until(600)
    assert (run.first_leak, run.judge.verdict) == (None, "stable")
