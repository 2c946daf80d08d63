"""The analysis, on made-up readings and a made-up clock."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.made_up import MIB, STEPS_PER_SECOND, Run, line
from leakwatch.analysis.judge import Judge
from leakwatch.analysis.series import Series
from leakwatch.readings import Holding, Inspection, Moment, Reading
from leakwatch.report import Vitals

seeds = st.integers(0, 10**6)


def slope(per_second, start=0.0, end=float("inf")):
    return lambda seconds: per_second * (min(max(seconds, start), end) - start)


def stairs(per_second, gap, phase=0.0):
    return lambda seconds: per_second * gap * ((seconds + phase * gap) // gap)


def teeth(height, period):
    return lambda seconds: height * (seconds / period % 1)


def functions(run):
    return [finding.sites[0].function for finding in run.judge.findings]


@given(st.floats(1, 200), seeds)
def test_a_slope_is_a_leak_with_its_line_and_rate(mib_per_second, seed):
    run = Run({"step": slope(mib_per_second * MIB)}, seed=seed).until(12)
    (finding,) = run.judge.findings
    assert (finding.verdict, functions(run)) == ("leak", ["step"])
    assert finding.per_second == pytest.approx(mib_per_second * MIB, rel=0.1)
    assert finding.per_step == pytest.approx(mib_per_second * MIB / STEPS_PER_SECOND, rel=0.1)


@given(st.floats(0.5, 5.5), st.floats(0, 0.99), seeds)
def test_stairs_are_a_leak_at_their_mean_rate(gap, phase, seed):
    run = Run({"evaluate": stairs(MIB, gap, phase)}, seed=seed).until(18)
    (finding,) = run.judge.findings
    assert finding.per_second == pytest.approx(MIB, rel=0.25)


@given(st.floats(0.5, 8), st.floats(10, 500), seeds)
def test_a_saw_tooth_alone_is_stable(period, height, seed):
    run = Run({"rollout": teeth(height * MIB, period)}, seed=seed).until(120)
    assert (run.first_leak, run.judge.verdict) == (None, "stable")


@given(st.floats(0.7, 4), seeds)
def test_a_fast_leak_is_found_at_once_under_a_saw_tooth(period, seed):
    run = Run({"rollout": teeth(200 * MIB, period), "step": slope(MIB)}, seed=seed).until(18)
    assert functions(run) == ["step"]


@pytest.mark.parametrize("period", [1.0, 7.3, 30, 61])
def test_a_mebibyte_a_minute_is_found_within_an_hour_under_a_huge_saw_tooth(period):
    run = Run({"rollout": teeth(500 * MIB, period), "step": slope(MIB / 60)}).until(3600)
    assert functions(run) == ["step"]
    assert run.judge.findings[0].per_second == pytest.approx(MIB / 60, rel=0.25)


@pytest.mark.parametrize("period", [1.0, 7.3])
def test_the_same_saw_tooth_is_stable_for_an_hour_and_seldom_traced(period):
    run = Run({"rollout": teeth(500 * MIB, period)}).until(3600)
    assert (run.first_leak, run.judge.verdict) == (None, "stable")
    assert run.traced_seconds < 0.1 * 3600


@given(st.floats(2, 5.5), st.floats(0.7, 3), seeds)
def test_stairs_are_found_at_once_under_a_saw_tooth(gap, period, seed):
    run = Run({"rollout": teeth(50 * MIB, period), "evaluate": stairs(MIB, gap)}, seed=seed)
    assert functions(run.until(19)) == ["evaluate"]


def test_a_rare_large_leak_is_found():
    run = Run({"checkpoint": stairs(MIB, 300)}).until(1600)
    assert functions(run) == ["checkpoint"]
    assert run.judge.findings[0].per_second == pytest.approx(MIB, rel=0.25)


@given(seeds)
def test_one_off_jumps_are_warm_up(seed):
    times = [random.Random(seed + n).uniform(0, 15) for n in range(5)]
    jumps = {f"jump{n}": lambda now, at=at: 30 * MIB * (now > at) for n, at in enumerate(times)}
    run = Run(jumps, seed=seed).until(60)
    assert (run.first_leak, run.judge.verdict) == (None, "stable")


@given(st.floats(0.5, 20), seeds)
def test_a_full_ring_is_not_blamed(ratio, seed):
    alone = Run(rings={"ring": slope(ratio * MIB)}, seed=seed).until(40)
    assert (alone.first_leak, alone.judge.verdict) == (None, "stable")
    both = Run({"log": slope(MIB)}, {"ring": slope((2 + ratio) * MIB)}, seed=seed).until(15)
    assert [site.function for site in both.judge.findings[0].sites] == ["log"]
    assert both.judge.findings[0].per_second == pytest.approx(MIB, rel=0.1)


def test_pages_taken_within_allocated_memory_are_never_a_leak():
    run = Run(resident=lambda seconds: min(20 * MIB * seconds - 2000 * MIB, 0)).until(60)
    assert run.first_leak is None
    assert [(each.verdict, each.kind) for each in run.judge.findings] == [("bounded", "filling")]


@pytest.mark.parametrize(("book", "looks"), [("heap_bytes", True), ("mapping_bytes", False)])
def test_slight_filling_is_looked_into_only_if_the_heap_has_much_to_fill(book, looks):
    judge, suspects = Judge(can_trace=False), []
    for second in range(20):
        sizes = {"heap_bytes": 300 * MIB, "mapping_bytes": 0}
        sizes[book] += 1024 * MIB
        resident = 300 * MIB + second * MIB // 8
        judge.add(Reading(Moment(second), Vitals(resident, resident, threads=1, **sizes)))
        suspects += judge.review()
    assert bool(suspects) == looks


def test_a_leak_that_starts_late_is_found_as_quickly():
    run = Run({"step": slope(MIB, start=1000)}).until(1015)
    assert functions(run) == ["step"]


@pytest.mark.parametrize("pace", [0.4, 0.65, 1.8])
@pytest.mark.parametrize("leaks_by", ["steps", "time"])
def test_a_change_of_pace_as_the_trace_begins_leaves_the_rate_right(leaks_by, pace):
    def leaked(seconds):
        clock = run.steps if leaks_by == "steps" else slope(STEPS_PER_SECOND)
        return 2500 * max(clock(seconds) - clock(100), 0)

    run = Run({"step": leaked})
    run.until(100)
    while not run.judge.wants_trace:
        run.until(run.seconds + 0.1)
    change = run.seconds
    run.steps = lambda now: STEPS_PER_SECOND * (now + (pace - 1) * max(now - change, 0))
    (finding,) = run.until(change + 120).judge.findings
    per_step = 2500 if leaks_by == "steps" else 2500 / pace
    assert finding.per_step == pytest.approx(per_step, rel=0.1)
    assert finding.explains > 0.85


def test_growth_with_no_line_is_unexplained():
    run = Run(untraced=slope(MIB)).until(150)
    (finding,) = run.judge.findings
    assert (finding.kind, finding.sites, finding.explains) == ("unexplained", (), 0)


@pytest.mark.parametrize("start", [0, 1000])
def test_an_import_that_takes_minutes_is_no_leak(start):
    run = Run({"import": slope(MIB, start, start + 300)}).until(start + 700)
    assert (run.first_leak, run.judge.verdict) == (None, "stable")


def test_stable_says_what_it_rules_out_and_rules_out_more_with_time():
    run = Run().until(5)
    assert (run.judge.verdict, run.judge.rules_out_per_second) == ("undecided", None)
    early, late = (run.until(n).judge.rules_out_per_second for n in (15, 3600))
    assert late < MIB / 60 < early < MIB


def test_a_leak_is_confirmed_by_three_cycles_or_five_minutes():
    run = Run({"step": slope(MIB)})
    run.cycle_seconds = 10
    confidences = [run.until(n).judge.findings[0].confidence for n in (25, 45)]
    assert confidences == ["suspected", "confirmed"]
    run = Run({"step": slope(MIB)})
    confidences = [run.until(n).judge.findings[0].confidence for n in (280, 320)]
    assert confidences == ["suspected", "confirmed"]
    assert run.traced_seconds < 40


def test_a_leak_that_stops_stays_and_can_resume():
    run = Run({"step": lambda now: slope(MIB, end=30)(now) + slope(MIB, start=80)(now)})
    (stopped,) = run.until(70).judge.findings
    assert (stopped.active, run.judge.verdict) == (False, "leak")
    (resumed,) = run.until(120).judge.findings
    assert (resumed.active, resumed.id) == (True, stopped.id)


def test_a_long_rollout_is_suspected_once_and_withdrawn():
    run = Run({"rollout": teeth(100 * MIB, 60)})
    assert run.until(50).judge.findings[0].confidence == "suspected"
    assert {run.until(n).judge.verdict for n in range(70, 900, 5)} == {"stable"}


def test_a_cache_that_starts_evicting_is_withdrawn():
    run = Run({"cache": slope(MIB, end=30)}).until(30)
    assert run.judge.verdict == "leak"
    run.lines, run.rings = {}, {"cache": slope(MIB)}
    run.untraced = lambda _: 30 * MIB
    assert run.until(70).judge.findings == []


def test_early_growth_that_ends_for_good_was_warm_up():
    run = Run({"load": slope(MIB, end=15)})
    assert [run.until(n).judge.verdict for n in (14, 200)] == ["leak", "stable"]


def test_a_frameworks_own_rollout_is_no_leak_until_it_outlasts_a_cycle():
    run = Run({"sample": slope(MIB)})
    holding = Holding(
        "episodes", "list", shares={line("sample"): MIB}, grew=True, is_library_local=True
    )
    run.inspection, run.cycle_seconds = Inspection(holdings=(holding,)), 20
    assert run.until(30).first_leak is None
    assert run.until(50).judge.verdict == "leak"


def test_a_month_of_readings_takes_bounded_space_and_keeps_its_troughs():
    series = Series(least_tooth=MIB)
    for minute in range(30 * 24 * 60):
        series.add(Moment(60.0 * minute), -1 if minute == 777 else minute % 5)
    assert len(series.values) < 600
    assert min(series.values) == -1


def test_the_rate_follows_a_change_of_pace():
    run = Run({"step": lambda now: slope(MIB)(now) + slope(3 * MIB, start=10)(now)}).until(60)
    (finding,) = run.judge.findings
    assert finding.per_second == pytest.approx(4 * MIB, rel=0.1)


def test_a_container_that_outgrows_its_supposed_cap_is_a_leak():
    run = Run({"step": slope(MIB)})
    capped = Holding(
        "log", "list", shares={line("step"): MIB}, grew=True, deep_bytes=9 * MIB, filled=0.3
    )
    run.inspection = Inspection(holdings=(capped,))
    assert run.until(20).judge.verdict == "bounded"
    run.inspection = Inspection(holdings=(replace(capped, filled=None),))
    assert run.until(70).judge.verdict == "leak"
