"""The analysis, on made-up readings and a made-up clock."""

import math
import random
from bisect import bisect
from dataclasses import replace
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.made_up import (
    BASE,
    MIB,
    STEPS_PER_SECOND,
    Run,
    inspection_of,
    line,
    slope,
    stairs,
    teeth,
    walk,
)
from leakwatch.analysis.leaks.history import History
from leakwatch.analysis.leaks.judge import Judge
from leakwatch.analysis.leaks.metrics import JUDGED
from leakwatch.analysis.leaks.series import Series
from leakwatch.model.readings import Blocks, Holder, Inspection, Line, Moment, Pool, Reading, Source
from leakwatch.process.progress import Progress, RunClock
from leakwatch.report import Vitals

seeds = st.integers(0, 10**6)


def functions(run):
    return [finding.sites[0].function for finding in run.judge.findings]


@given(st.floats(1, 200), seeds)
def test_a_slope_is_a_leak_with_its_line_and_rate(mib_per_second, seed):
    run = Run({"step": slope(mib_per_second * MIB)}, seed=seed).until(20)
    (finding,) = run.judge.findings
    assert (finding.verdict, functions(run)) == ("leak", ["step"])
    assert finding.per_second == pytest.approx(mib_per_second * MIB, rel=0.1)
    assert finding.per_step == pytest.approx(mib_per_second * MIB / STEPS_PER_SECOND, rel=0.1)


@given(st.floats(0.5, 5.5), st.floats(0, 0.99), seeds)
def test_stairs_are_a_leak_at_their_mean_rate(gap, phase, seed):
    run = Run({"evaluate": stairs(MIB, gap, phase)}, seed=seed).until(28)
    (finding,) = run.judge.findings
    assert finding.per_second == pytest.approx(MIB, rel=0.25)


@given(st.floats(0.5, 8), st.floats(10, 500), seeds)
def test_a_saw_tooth_alone_is_stable(period, height, seed):
    run = Run({"rollout": teeth(height * MIB, period)}, seed=seed).until(120)
    assert (run.first_leak, run.judge.verdict) == (None, "stable")


@given(st.floats(0.7, 4), seeds)
def test_a_fast_leak_is_found_at_once_under_a_saw_tooth(period, seed):
    run = Run({"rollout": teeth(200 * MIB, period), "step": slope(MIB)}, seed=seed).until(28)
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
    assert functions(run.until(28)) == ["evaluate"]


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
    both = Run({"log": slope(MIB)}, {"ring": slope((2 + ratio) * MIB)}, seed=seed).until(25)
    assert [site.function for site in both.judge.findings[0].sites] == ["log"]
    assert both.judge.findings[0].per_second == pytest.approx(MIB, rel=0.25)


@pytest.mark.parametrize(
    ("unwritten", "answer"), [(2000, ("bounded", "filling")), (0, ("leak", "unexplained"))]
)
def test_pages_that_no_allocator_counts_are_bounded_only_if_there_is_room_for_them(
    unwritten, answer
):
    run = Run(untraced=lambda _: unwritten * MIB, resident=lambda now: (6 * now - unwritten) * MIB)
    (finding,) = run.until(60).judge.findings
    assert (finding.verdict, finding.kind) == answer
    assert (finding.ceiling or 0) == pytest.approx(unwritten * MIB, rel=0.05)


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
    run = Run({"step": slope(MIB, start=1000)}).until(1025)
    assert functions(run) == ["step"]


@pytest.mark.parametrize("pace", [0.4, 0.65, 1.8])
@pytest.mark.parametrize("leaks_by", ["steps", "time"])
def test_a_change_of_pace_as_the_trace_begins_leaves_the_rate_right(leaks_by, pace):
    def leaked(seconds):
        clock = run.steps if leaks_by == "steps" else slope(STEPS_PER_SECOND)
        return 2500 * max(clock(seconds) - clock(100), 0)

    run = Run({"step": leaked})
    run.until(100)
    while not run.is_tracing:
        run.until(run.seconds + 0.1)
    change = run.seconds
    run.steps = lambda now: STEPS_PER_SECOND * (now + (pace - 1) * max(now - change, 0))
    (finding,) = run.until(change + 120).judge.findings
    per_step = 2500 if leaks_by == "steps" else 2500 / pace
    assert finding.per_step == pytest.approx(per_step, rel=0.1)
    assert finding.explains > 0.85


@pytest.mark.parametrize("seed", range(4))
def test_a_search_whose_trials_get_longer_has_its_whole_rate(seed):
    ends = list(accumulate([0, 4, 6, 8, 11, 14, 17, 20, 20]))

    def trials(seconds):
        done = bisect(ends, seconds) - 1
        return done + (seconds - ends[done]) / (ends[done + 1] - ends[done])

    run = Run({"model": lambda seconds: 5 * MIB * int(trials(seconds))}, seed=seed)
    run.steps = lambda seconds: 1 + 5 * trials(seconds)
    (finding,) = run.until(80).judge.findings
    assert finding.per_step == pytest.approx(MIB, rel=0.1)
    assert finding.explains > 0.75


@pytest.mark.parametrize(
    ("seconds", "last_import", "gained_mib"), [(100, 5, 95), (5000, 5, 4995), (100, 99, 50)]
)
def test_the_imports_of_a_run_with_no_steps_are_no_part_of_its_rise(
    seconds, last_import, gained_mib
):
    history = History(JUDGED)
    for now in range(seconds + 1):
        size = (80 * min(now, 5) + now) * MIB
        vitals = Vitals(size, size, heap_bytes=size)
        history.add(Reading(Moment(now), vitals, modules=min(now, last_import)))
    assert history.floor_gain == pytest.approx(gained_mib * MIB, rel=0.05)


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


@pytest.mark.parametrize(("cycle_seconds", "when"), [(0.01, 60), (10, 60), (30, 120), (1000, 300)])
def test_a_leak_is_confirmed_by_a_minute_and_three_cycles_or_by_five_minutes(cycle_seconds, when):
    run = Run({"step": slope(MIB)})
    run.cycle_seconds = cycle_seconds
    confidences = [run.until(when + n).judge.findings[0].confidence for n in (-8, 8)]
    assert confidences == ["suspected", "confirmed"]


def test_growth_that_has_ended_is_not_confirmed_while_we_wait_for_its_next_stair():
    run = Run({"warm_up": lambda seconds: stairs(MIB, 8)(min(seconds, 42))})
    run.cycle_seconds = 5
    leaks = [it for n in range(200) for it in run.until(n).judge.findings if it.verdict == "leak"]
    assert {each.confidence for each in leaks} == {"suspected"}


@pytest.mark.parametrize("fills_for", [20, 120, 1200])
@pytest.mark.parametrize("with_steps", ["throughout", "afterwards", "never"])
def test_what_fills_and_then_stays_level_was_no_leak(fills_for, with_steps):
    run = Run({"cache": slope(2 * MIB, end=fills_for)})
    if with_steps != "throughout":
        run.steps = slope(STEPS_PER_SECOND * (with_steps == "afterwards"), start=fills_for)
    run.until(fills_for + (30 if with_steps == "throughout" and fills_for < 600 else 90))
    assert run.judge.verdict == ("bounded" if run.first_leak else "stable")
    for finding in run.judge.findings:
        assert finding.ceiling == pytest.approx(2 * MIB * fills_for, rel=0.5)


def test_a_final_evaluation_erases_nothing():
    run = Run({"step": slope(MIB, end=40)})
    run.steps = slope(STEPS_PER_SECOND, end=40)
    (finding,) = run.until(600).judge.findings
    assert (finding.verdict, finding.active) == ("leak", False)


def test_a_leak_that_pauses_is_the_same_leak_and_is_then_given_longer():
    run = Run({"step": lambda now: MIB * (30 * (now // 80) + min(now % 80, 30))})
    (levelled,) = run.until(75).judge.findings
    assert levelled.verdict == "bounded"
    seen = {(f.id, f.verdict) for n in range(125, 800, 5) for f in run.until(n).judge.findings}
    assert seen == {(levelled.id, "leak")}


@given(seeds)
def test_uneven_stairs_that_go_on_stay_a_leak(seed):
    generator = random.Random(seed)
    times = list(accumulate(generator.uniform(1, 9) for _ in range(100)))
    sizes = [0, *accumulate(generator.uniform(5, 60) * MIB for _ in times)]
    run = Run({"video": lambda now: sizes[bisect(times, now)]}, seed=seed).until(60)
    seen = [(f.verdict, f.active) for n in range(60, 240, 3) for f in run.until(n).judge.findings]
    assert {verdict for verdict, _ in seen} == {"leak"}
    assert seen.count(("leak", True)) >= 57  # three small stairs in a row can pass for a stop


@pytest.mark.parametrize("steps", [slope(0), slope(STEPS_PER_SECOND, end=1)], ids=["none", "stuck"])
def test_growth_while_no_step_passes_gets_a_minute_and_words_that_allow_for_loading(steps):
    run = Run({"load": slope(5 * MIB)})
    run.steps = steps
    assert run.until(58).first_leak is None
    (finding,) = run.until(80).judge.findings
    assert "may only be loading" in finding.cause


def test_slow_steps_are_never_stable_and_get_their_true_rate():
    run = Run({"step": stairs(MIB, 20)})
    run.steps = lambda now: now // 20
    assert "stable" not in {run.until(n).judge.verdict for n in range(22, 140, 2)}
    assert run.judge.findings[0].per_second == pytest.approx(MIB, rel=0.1)


@pytest.mark.parametrize(("compilations", "is_leak"), [(4, False), (40, True)])
def test_compiling_is_a_leak_only_if_it_keeps_coming_back(compilations, is_leak):
    run = Run({"compile": lambda now: 30 * MIB * min(now // 6, compilations)})
    assert bool(run.until(150).first_leak) == is_leak


@pytest.mark.parametrize("can_trace", [True, False])
def test_a_random_walk_is_no_leak(can_trace):
    runs = [
        Run({"walk": walk(100 * MIB, 3 * MIB, n)}, can_trace=can_trace, seed=n) for n in range(20)
    ]
    assert [run.until(300).first_leak for run in runs] == [None] * 20


def test_what_stable_rules_out_allows_for_jumps():
    run = Run({"load": lambda now: 1024 * MIB * ((now > 60) + (now > 120))}).until(170)
    assert run.judge.rules_out_per_second > 2048 * MIB / 170


def test_five_thousand_small_lines_add_up():
    judge, sources = Judge(), [Source(Pool.PYTHON, *[Line("many.py", n)] * 2) for n in range(5000)]
    for second in range(20):
        heap, traced = (300 + second) * MIB, dict.fromkeys(sources[: 32 * second], MIB / 32)
        judge.add(
            Reading(
                Moment(second, second + 1), Vitals(heap, heap, heap_bytes=heap), traced, MIB // 32
            )
        )
    (suspect,) = judge.review()
    assert sum(suspect.lines.values()) == pytest.approx(MIB, rel=0.05)


def test_a_long_rollout_is_suspected_once_and_withdrawn():
    run = Run({"rollout": teeth(100 * MIB, 60)})
    assert run.until(50).judge.findings[0].confidence == "suspected"
    assert {run.until(n).judge.verdict for n in range(75, 900, 5)} == {"stable"}


def test_garbage_that_is_collected_at_last_keeps_its_cause_and_is_no_leak():
    run = Run({"shards": teeth(100 * MIB, 60)})
    blocks = {line("shards"): Blocks(object_bytes=MIB, garbage_bytes=MIB)}
    run.inspection = replace(inspection_of(blocks), blocks=blocks)
    assert run.until(50).judge.verdict == "leak"
    for seconds in range(75, 900, 5):
        (finding,) = run.until(seconds).judge.findings
        assert (finding.verdict, finding.kind) == ("bounded", "garbage")
    assert "gc.collect()" in finding.fix


def test_garbage_that_goes_higher_than_before_has_no_ceiling_until_it_is_collected_again():
    run = Run({"shards": lambda now: 2 * MIB * (now if now < 40 else (now - 40) % 100)})
    blocks = {line("shards"): Blocks(object_bytes=MIB, garbage_bytes=MIB)}
    run.inspection = replace(inspection_of(blocks), blocks=blocks)
    assert run.until(60).judge.verdict == "bounded"
    for seconds in range(100, 135, 5):
        (finding,) = run.until(seconds).judge.findings
        assert (finding.verdict != "bounded", finding.ceiling) == (True, None)
    for seconds in range(150, 600, 5):
        (finding,) = run.until(seconds).judge.findings
        assert finding.verdict == "bounded"
        assert finding.ceiling == pytest.approx(200 * MIB, rel=0.15)


@pytest.mark.parametrize("are_written", [False, True])
def test_mappings_that_grow_beside_the_heap_are_a_leak_only_if_written(are_written):
    mapped = stairs(MIB, 8)

    class RunWithMappings(Run):
        def _reading(self):
            reading, size = super()._reading(), int(mapped(self.seconds))
            anonymous = reading.vitals.anonymous_bytes + size * are_written
            vitals = replace(reading.vitals, anonymous_bytes=anonymous, mapping_bytes=size)
            return replace(reading, vitals=vitals)

    run = RunWithMappings(untraced=slope(MIB), can_trace=False).until(90)
    assert len(run.judge.findings) == 1 + are_written


class RunInSharedMemory(Run):
    def _reading(self):
        reading = super()._reading()
        shared = reading.vitals.heap_bytes - BASE
        vitals = Vitals(BASE + shared, BASE, shared_bytes=shared, heap_bytes=BASE)
        traced = reading.traced and {
            source._replace(pool=Pool.SHARED): size for source, size in reading.traced.items()
        }
        return replace(reading, vitals=vitals, traced=traced)


@pytest.mark.parametrize("start", range(4))
def test_a_look_that_had_no_lines_does_not_put_off_the_first_that_has_them(start):
    for seed in range(10):
        run = RunInSharedMemory({"segments": slope(MIB, start=start)}, seed=seed)
        assert run.until(30).first_leak, seed


def test_a_cache_that_starts_evicting_has_levelled_off():
    run = Run({"cache": slope(MIB, end=30)}).until(30)
    assert run.judge.verdict == "leak"
    run.lines, run.rings = {}, {"cache": slope(MIB)}
    run.untraced = lambda _: 30 * MIB
    assert run.until(70).judge.verdict == "bounded"


def test_a_frameworks_own_rollout_is_no_leak_until_it_outlasts_a_cycle():
    run = Run({"sample": slope(MIB)})
    holder = Holder(
        "episodes", "list", shares={line("sample"): MIB}, grew=True, is_library_local=True
    )
    run.inspection, run.cycle_seconds = Inspection(holders=(holder,)), 20
    assert run.until(30).first_leak is None
    assert run.until(50).judge.verdict == "leak"


def test_a_month_of_readings_takes_bounded_space_and_keeps_its_troughs():
    series = Series(least_drop=MIB)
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
    capped = Holder(
        "log", "list", shares={line("step"): MIB}, grew=True, deep_bytes=9 * MIB, filled=0.3
    )
    run.inspection = Inspection(holders=(capped,))
    assert run.until(20).judge.verdict == "bounded"
    run.inspection = Inspection(holders=(replace(capped, filled=None),))
    assert run.until(70).judge.verdict == "leak"


def test_the_clock_misses_nothing_of_a_long_call_but_most_of_a_pause_between_calls(monkeypatch):
    monkeypatch.setattr("leakwatch.process.progress.monotonic", lambda: now)
    now = 0
    clock = RunClock(Progress())
    now = 60
    clock.pause()
    now = 3600
    assert clock.now().seconds == 70


def test_an_evaluation_that_needs_less_memory_than_a_step_hides_no_leak():
    judge, suspects = Judge(can_trace=False), []
    for second in range(60):
        is_training = second % 20 < 12
        heap = (300 + second + 100 * is_training) * MIB
        moment = Moment(second, 1 + 12 * (second // 20) + min(second % 20, 12))
        judge.add(
            Reading(moment, Vitals(heap, heap, heap_bytes=heap), is_between_steps=is_training)
        )
        suspects += judge.review()
    assert suspects[0].measured.per_second == pytest.approx(MIB, rel=0.1)
    assert suspects[0].measured.end.seconds < 30


@pytest.mark.parametrize(("in_garbage", "is_leak"), [(MIB, True), (0, False)])
def test_growth_with_ups_and_downs_is_a_leak_sooner_if_it_is_garbage(in_garbage, is_leak):
    jitter = random.Random(0)
    run = Run({"draw": lambda now: 0.7 * MIB * now + jitter.uniform(0, 10 * MIB)})
    run.inspection = Inspection(blocks={line("draw"): Blocks(MIB, garbage_bytes=in_garbage)})
    assert bool(run.until(30).first_leak) == is_leak


def doubling(per_second, end=float("inf")):
    """The room of an arena that is filled at this rate."""
    return lambda seconds: 2 ** math.ceil(math.log2(MIB + per_second * min(seconds, end)))


@pytest.mark.parametrize("seed", range(3))
def test_an_arena_that_doubles_leaks_at_the_rate_at_which_it_is_filled(seed):
    room = doubling(MIB)
    run = Run(untraced=room, resident=lambda now: MIB * now - room(now), seed=seed)
    for seconds in (30, 100, 250, 700):
        (finding,) = run.until(seconds).judge.findings
        assert (finding.verdict, finding.per_second) == ("leak", pytest.approx(MIB, rel=0.25))


@pytest.mark.parametrize("seed", range(3))
def test_an_arena_that_doubles_has_the_line_of_its_last_block(seed):
    room = doubling(MIB)
    run = Run({"lookup": room}, resident=lambda now: MIB * now - room(now), seed=seed).until(30)
    assert (run.judge.verdict, functions(run)) == ("leak", ["lookup"])
    assert run.judge.findings[0].per_second == pytest.approx(MIB, rel=0.25)


def test_one_buffer_that_is_allocated_and_then_filled_is_no_arena():
    room = stairs(40 * MIB, 5)
    run = Run(
        untraced=lambda now: min(room(now), 200 * MIB),
        resident=lambda now: MIB * now - min(room(now), 200 * MIB),
    )
    assert run.until(100).first_leak is None


@pytest.mark.parametrize("written", [0.3, 0.6, 1.0])
def test_a_rate_is_that_of_the_pages_which_are_written(written):
    run = Run({"kernels": slope(4 * MIB)}, resident=slope((written - 1) * 4 * MIB))
    (finding,) = run.until(40).judge.findings
    assert finding.per_second == pytest.approx(4 * MIB * written, rel=0.1)


@pytest.mark.parametrize("is_garbage", [True, False])
def test_peaks_that_rise_over_a_level_floor_are_a_leak_and_say_whether_they_are_garbage(is_garbage):
    drops = list(accumulate(range(2, 20), initial=0))  # each tooth is a second longer than the last

    def tooth(now):
        return 50 * MIB * (now - drops[bisect(drops, now) - 1])

    def kept_by_malloc(now):
        return max(50 * MIB * bisect(drops, now) - tooth(now), 0)

    run = Run({"render": tooth})
    run.free = kept_by_malloc
    blocks = {line("render"): Blocks(object_bytes=MIB, garbage_bytes=MIB * is_garbage)}
    run.inspection = replace(inspection_of(blocks), blocks=blocks)
    leaks = [it.kind for it in run.until(90).judge.findings if it.verdict == "leak"]
    assert leaks == ["garbage" if is_garbage else "unexplained"]


@pytest.mark.parametrize("is_garbage", [True, False])
def test_tall_teeth_of_one_height_are_no_leak_but_are_told_of_if_they_are_garbage(is_garbage):
    run = Run({"render": teeth(2000 * MIB, 7)})
    blocks = {line("render"): Blocks(object_bytes=MIB, garbage_bytes=MIB * is_garbage)}
    run.inspection = replace(inspection_of(blocks), blocks=blocks)
    found = [(it.verdict, it.kind) for it in run.until(200).judge.findings]
    assert (found, run.first_leak) == ([("bounded", "garbage")] * is_garbage, None)
