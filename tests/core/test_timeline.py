"""When a run is warned and stopped, on made-up looks at one limit."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.made_up import MIB
from leakwatch.analysis.oom.timeline import MOST_FLOORS, Timeline
from leakwatch.model.flight import LimitUsage

LIMIT = 2000


def looks(used, seconds, step=lambda time: int(50 * time)):
    """Each look's time and pressure, ten times a second, until the limit. `used` gives MiB."""
    timeline = Timeline()
    for tick in range(int(10 * seconds)):
        time = tick / 10
        if (size := int(used(time) * MIB)) >= LIMIT * MIB:
            return
        usage = LimitUsage("memory", "cgroup", LIMIT * MIB, size, size)
        yield time, timeline.add(time, usage, step(time), step(time))


def stops(pressure):
    return bool(pressure.rise and pressure.rise.is_about_to_cross and pressure.rise.could_stop)


def first(condition, seen):
    return next((time for time, pressure in seen if condition(pressure)), None)


@given(st.integers(5, 800))
def test_a_rise_is_warned_of_and_then_stopped_before_the_limit(rate):
    death = 1800 / rate
    seen = list(looks(lambda time: 200 + rate * time, death + 1))
    warned, stopped = first(lambda it: it.is_near, seen), first(stops, seen)
    assert 0.4 * death < warned <= stopped < death - 0.5
    assert stopped > min(death - 1.2, 0.8 * death)


@given(st.integers(0, 100), st.integers(0, 500))
def test_a_run_that_lives_close_to_its_limit_is_never_stopped(seed, tooth):
    noise = random.Random(seed).random
    seen = list(looks(lambda _: 1980 - tooth * noise(), 40))
    assert first(lambda it: it.is_near, seen) is not None
    assert first(stops, seen) is None


def test_loading_that_takes_less_than_half_of_the_room_is_not_warned_of():
    seen = looks(lambda time: 100 + min(600 * time, 900), 10)
    assert first(lambda it: it.is_near, seen) is None


def test_an_earlier_rise_does_not_count_towards_a_later_one():
    seen = looks(lambda time: min(600 * time, 900) + min(max(200 * (time - 8), 0), 400), 15)
    assert first(lambda it: it.is_near, seen) is None


def test_a_phase_that_has_ended_by_the_next_step_stops_nothing():
    seen = list(
        looks(lambda time: min(200 + 500 * time, 1900), 15, lambda t: int(max(t - 3.4, 0) * 50))
    )
    assert any(it.rise and it.rise.is_about_to_cross for _, it in seen)
    assert first(stops, seen) is None


@pytest.mark.parametrize("seconds", [0.5, 2, 5])
def test_slow_steps_that_each_keep_much_are_stopped_with_a_step_to_spare(seconds):
    def step(time):
        return int(time / seconds)

    stopped = first(stops, looks(lambda time: 100 + 250 * step(time), 60, step))
    assert step(stopped) in (5, 6)


def test_the_floors_of_a_long_run_stay_few_and_span_it():
    *_, (time, last) = looks(lambda time: 200 + time, 300)
    floors = last.usage.floors
    assert len(floors) <= MOST_FLOORS
    assert (floors[0][0], floors[-1][0]) == (0.1, time)
