"""Whether a run died of memory, why, and what took it, on made-up recordings."""

import signal
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.made_up import MIB, leak, process_report
from leakwatch.analysis.oom.account import NAMES
from leakwatch.analysis.oom.host_uses import MODULES_BYTES
from leakwatch.analysis.oom.out_of_memory import explain_ending
from leakwatch.analysis.oom.peaks import HighWater
from leakwatch.analysis.oom.timeline import Timeline
from leakwatch.model.flight import (
    Ending,
    Holding,
    Holdings,
    LimitUsage,
    ProcessUsage,
    Raised,
    Record,
    RecordedLine,
    Recordings,
    Refusal,
    RunUsage,
)
from leakwatch.outputs import text
from leakwatch.report import Frame, Limit, Site, Vitals

LIMIT = 2000 * MIB
KILLED = Ending(1, status=-signal.SIGKILL)
REPORT = process_report(1, "main")


def site(number):
    stack = (Frame("/app/train.py", number, "work"),)
    return Site("/app/train.py", number, "work", stack=stack, source="kept.append(x)")


def line(number, resident, allocated=None, time=1e9):
    allocated = (allocated or resident) * MIB
    return RecordedLine(site(number), resident * MIB, allocated, allocated, time)


def recorded(used, seconds, steps=lambda time: int(time * 10), others=lambda _: 0, lines=()):
    """A run of one process whose memory, in MiB, is a function of time."""
    timeline = Timeline()
    for tick in range(int(10 * seconds) + 1):
        time = tick / 10
        own = int(used(time) * MIB)
        usage = LimitUsage("memory", "cgroup", LIMIT, own + int(others(time) * MIB), own)
        usage = timeline.add(time, usage, steps(time), steps(time)).usage
    run_usage = RunUsage(
        time, [usage], [ProcessUsage(1, "main", own, own)], steps(time), kill_count=3
    )
    return Recordings(run_usage, {1: Record(1, time, own, own, lines=lines)})


def until(end):
    return lambda time: int(10 * min(time, end))


def evaluation(**more):
    return recorded(lambda time: 480 + 500 * max(time - 30, 0), 33, until(30), **more)


def changed(recordings, **changes):
    return replace(recordings, run_usage=recordings.run_usage._replace(**changes))


RUNS = {
    "an evaluation": (evaluation(), "peak"),
    "an evaluation after warm-up": (
        recorded(lambda t: 100 + min(300 * t, 1500) + 380 * max(t - 30, 0), 31, until(30)),
        "peak",
    ),
    "an evaluation after a cache has filled at once": (
        recorded(lambda t: 100 + 1500 * (t > 25) + 380 * max(t - 30, 0), 31, until(30)),
        "peak",
    ),
    "an evaluation beside a small leak": (
        recorded(lambda t: 200 + 10 * t + 500 * max(t - 30, 0), 32.9, until(30)),
        "peak",
    ),
    "an evaluation that a leak has left no room": (
        recorded(lambda t: 200 + 50 * t + 250 * max(t - 30, 0), 31, until(30)),
        "leak",
    ),
    "a fast leak": (recorded(lambda t: 180 + 300 * t, 6), "leak"),
    "a leak that begins late": (recorded(lambda t: 180 + 300 * max(t - 60, 0), 66), "leak"),
    "a leak of three steps": (recorded(lambda t: 180 + 300 * t, 6, lambda t: int(t / 1.9)), "leak"),
    "a leak whose last step is long": (recorded(lambda t: 180 + 300 * t, 6, until(2)), "leak"),
    "loading": (recorded(lambda t: 180 + 300 * t, 6, until(0)), "size"),
    "the first step": (recorded(lambda t: 180 + 300 * t, 6, until(0.1)), "size"),
    "a buffer": (recorded(lambda t: 180 + 300 * t, 6, lines=[line(7, 1800, 9000, 0)]), "size"),
    "an array that is replaced by a longer one": (
        recorded(lambda t: 180 + 300 * t, 6, lines=[line(7, 1300), line(7, 500, 1300)]),
        "leak",
    ),
    "steps that barely fit": (recorded(lambda t: 1960, 20), "size"),
    "a neighbour that grows": (recorded(lambda t: 1200, 20, others=lambda t: 39 * t), "neighbours"),
    "a neighbour that was there": (
        recorded(lambda t: 100 + 100 * t, 3, until(0), others=lambda _: 1580),
        "neighbours",
    ),
    "a leak beside a neighbour": (
        recorded(lambda t: 80 + 40 * t, 20, others=lambda _: 1100),
        "leak",
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_why(name):
    recordings, why = RUNS[name]
    found = explain_ending(recordings, KILLED, REPORT)
    assert found.why == why
    assert sum(use.bytes for use in found.uses) == found.used


def test_other_ranks_are_not_called_neighbours():
    recordings = changed(RUNS["a neighbour that grows"][0], has_other_ranks=True)
    found = explain_ending(recordings, KILLED, REPORT)
    assert found.why != "neighbours"
    assert found.uses[0].holder == "other ranks and programs"


@pytest.mark.parametrize(
    ("used", "ending", "is_out"),
    [
        (1000, KILLED, False),
        (1000, KILLED._replace(kill_count=4), True),
        (1900, KILLED, True),
        (1900, Ending(1), True),
        (1900, KILLED._replace(kill_count=3), False),
        (1900, Ending(1, status=-signal.SIGTERM, kill_count=4), False),
        (1900, Ending(1, status=0), False),
        (1900, Ending(1, raised=Raised("ValueError")), False),
        (1990, Ending(1, may_be_orderly=True), False),
    ],
)
def test_a_level_run_is_out_of_memory_only_with_evidence(used, ending, is_out):
    assert bool(explain_ending(recorded(lambda _: used, 20), ending, REPORT)) == is_out


@pytest.mark.parametrize(
    ("reached", "ending", "is_out"),
    [
        (1300, KILLED, False),
        (1600, KILLED, True),
        (1600, KILLED._replace(kill_count=3), False),
        (1900, KILLED._replace(kill_count=3), True),
        (1900, Ending(1, may_be_orderly=True), False),
        (1990, Ending(1, may_be_orderly=True), True),
    ],
)
def test_a_rising_run_need_not_be_seen_at_its_limit(reached, ending, is_out):
    rising = recorded(lambda time: reached - 200 * (5 - time), 5)
    assert bool(explain_ending(rising, ending, REPORT)) == is_out


def test_a_record_that_is_newer_than_the_last_look_gives_the_end():
    level = recorded(lambda _: 300, 20)
    last = Record(1, 23, 1990 * MIB, 1990 * MIB, step=205, lines=[line(7, 1690, 8000, 20)])
    found = explain_ending(replace(level, records={1: last}), Ending(1), REPORT)
    assert (found.why, found.step, found.used, found.requested) == (
        "peak",
        205,
        1990 * MIB,
        8000 * MIB,
    )
    assert found.at == site(7)


@pytest.mark.parametrize(
    ("ending", "is_out"),
    [
        (Ending(1, 21, raised=Raised("SolverError", site(7))), True),
        (Ending(1, 21, raised=Raised("SolverError", site(8))), False),
        (Ending(1, 21, status=-signal.SIGABRT), True),
        (Ending(1, 60, status=-signal.SIGABRT), False),
        (Ending(1, 21, status=-signal.SIGKILL), False),
    ],
)
def test_a_failed_allocation_counts_only_if_the_run_did_not_get_over_it(ending, is_out):
    level = recorded(lambda _: 300, 20)
    refused = replace(level.records[1], refusal=Refusal(2**40, 20, site(7)))
    found = explain_ending(replace(level, records={1: refused}), ending, REPORT)
    assert (found and (found.requested, found.at)) == ((2**40, site(7)) if is_out else None)


@pytest.mark.parametrize(("used", "resource"), [(63, "shared_memory"), (5, None)])
def test_a_bus_error_is_put_down_to_shared_memory_only_if_that_is_full(used, resource):
    level = recorded(lambda _: 300, 20)
    gauges = [*level.run_usage.gauges, LimitUsage("shared_memory", "/dev/shm", 64 * MIB, 0, 0)]
    ending = Ending(1, status=-signal.SIGBUS, shared_memory=Limit("/dev/shm", 64 * MIB, used * MIB))
    found = explain_ending(changed(level, gauges=gauges), ending, REPORT)
    assert (found and found.resource) == resource


@pytest.mark.parametrize(("rate", "resource"), [(10, "descriptors"), (1, None), (0, None)])
def test_a_run_that_fell_silent_as_its_descriptors_ran_out(rate, resource):
    report = process_report(1, "main", descriptor_limit=64)
    found = explain_ending(
        recorded(lambda _: 300, 20), Ending(1, descriptors_per_second=rate), report
    )
    assert (found and found.resource) == resource


def test_one_line_in_several_workers_is_one_use():
    loading = recorded(lambda t: 180 + 300 * t, 6, until(0))
    workers = [ProcessUsage(pid, f"worker {pid}", 450 * MIB, 450 * MIB) for pid in (2, 3, 4, 5)]
    records = {each.pid: Record(each.pid, 0, 0, 0, lines=[line(7, 400)]) for each in workers}
    holdings = {2: Holdings([Holding("table", 400 * MIB, places=[line(7, 400).place])])}
    run_usage = loading.run_usage._replace(
        processes=[ProcessUsage(1, "main", 180 * MIB, 180 * MIB), *workers]
    )
    found = explain_ending(Recordings(run_usage, records, holdings), KILLED, REPORT)
    table, rest = found.uses
    assert (table.bytes, table.holder, len(table.processes)) == (1600 * MIB, "table", 4)
    assert (rest.bytes, rest.holder, rest.sites) == (380 * MIB, None, ())
    assert "fewer workers" in found.fix


def test_a_buffer_that_is_older_than_the_watch_gets_what_has_filled_since_the_look():
    holdings = Holdings([Holding("Buffer.rows", 800 * MIB, 9000 * MIB)], 980 * MIB)
    recordings = replace(recorded(lambda t: 180 + 300 * t, 6), holdings={1: holdings})
    found = explain_ending(recordings, KILLED, REPORT)
    assert (found.why, found.uses[0].holder, found.uses[0].bytes) == (
        "size",
        "Buffer.rows",
        1800 * MIB,
    )


def test_a_finding_gives_its_holder_and_its_fix():
    finding = leak(sites=(site(7),), size=1500 * MIB, cause="It grows.", fix="Trim it.")
    recordings = recorded(lambda t: 180 + 30 * t, 60, lines=[line(7, 1800)])
    found = explain_ending(recordings, KILLED, process_report(1, "main", findings=[finding]))
    assert (found.uses[0].holder, found.fix) == ("Maze.trace", "Trim it.")


@given(st.lists(st.integers(1, 1500), max_size=15), st.lists(st.integers(1, 1500), max_size=4))
def test_the_uses_add_up_to_what_was_measured_whatever_the_samples_say(sampled, held):
    lines = [line(number, size) for number, size in enumerate(sampled)]
    holdings = Holdings([Holding(f"name{at}", size * MIB) for at, size in enumerate(held)])
    found = explain_ending(replace(evaluation(lines=lines), holdings={1: holdings}), KILLED, REPORT)
    *sizes, rest = (use.bytes for use in found.uses)
    assert sum(sizes) + rest == pytest.approx(found.used, abs=len(sizes))
    assert sizes == sorted(sizes, reverse=True)


def mixed(holes=0, garbage=0):
    """A run that dies with 1,980 MiB, as its buffer fills. The buffer has what the other rows leave."""
    replay, cycles = line(7, 1600 - holes - garbage, 9000, 0), line(8, garbage)
    record = Record(1, 6, 1980 * MIB, 1880 * MIB, lines=[replay, cycles], step=60)
    record = replace(record, imported_bytes=200 * MIB, leakwatch_resident_bytes=50 * MIB)
    held = [
        Holding("replay", replay.resident_bytes, places=[replay.place]),
        Holding(NAMES["garbage"], garbage * MIB, places=[cycles.place]),
    ]
    recordings = changed(
        recorded(lambda t: 180 + 300 * t, 6),
        processes=[ProcessUsage(1, "main", record.rss_bytes, record.anonymous_bytes)],
    )
    vitals = Vitals(record.rss_bytes, record.anonymous_bytes, allocator_free_bytes=holes * MIB)
    report = replace(REPORT, processes=(replace(REPORT.processes[0], vitals=vitals),))
    return replace(recordings, records={1: record}, holdings={1: Holdings(held)}), report


def post_mortem_of(recordings, report):
    return explain_ending(recordings, KILLED, report)


def peak_of(recordings, report):
    water = HighWater()
    water.add(0, 0, Vitals(180 * MIB, 180 * MIB))
    water.add(0.1, 1, Vitals(180 * MIB, 180 * MIB))
    water.add(6, 60, report.processes[0].vitals)
    water.record = recordings.records[1]
    return water.peak(1, "main", recordings.holdings[1])[0]


@pytest.mark.parametrize("account_of", [post_mortem_of, peak_of])
def test_what_is_not_the_programs_data_has_rows_that_add_up_to_the_kernels_figure(account_of):
    uses = account_of(*mixed(holes=500, garbage=300)).uses
    assert [(use.kind or use.holder, use.bytes) for use in uses] == [
        ("replay", 800 * MIB),
        ("allocator", 500 * MIB),
        ("garbage", 300 * MIB),
        ("imports", 200 * MIB),
        ("mapped", 100 * MIB),
        ("leakwatch", 50 * MIB + MODULES_BYTES),
        (None, 30 * MIB - MODULES_BYTES),
    ]


@pytest.mark.parametrize("account_of", [post_mortem_of, peak_of])
def test_free_memory_that_is_not_resident_takes_nothing_from_the_other_rows(account_of):
    recordings, report = mixed()
    (process,) = report.processes
    process = replace(process, vitals=replace(process.vitals, allocator_free_bytes=5000 * MIB))
    uses = account_of(recordings, replace(report, processes=(process,))).uses
    sizes = {use.kind or use.holder: use.bytes for use in uses}
    assert (sizes["replay"], sizes["mapped"], sizes["imports"]) == (
        1600 * MIB,
        100 * MIB,
        200 * MIB,
    )
    assert sum(sizes.values()) == 1980 * MIB


@pytest.mark.parametrize(
    ("row", "cause", "fix"),
    [
        ("holes", "holes, which were freed but not returned, take 500 MiB", "LD_PRELOAD"),
        ("garbage", "cycles that wait for a collection take 500 MiB", "gc.collect()"),
    ],
)
def test_holes_or_garbage_are_in_the_cause_and_the_fix_only_if_large(row, cause, fix):
    large, small = (post_mortem_of(*mixed(**{row: size})) for size in (500, 100))
    assert cause in large.cause
    assert fix in large.fix
    assert large.fix.endswith(
        ". If that is not enough, lower the capacity of `replay`, or store its entries in a smaller type."
    )
    assert small.cause == "A buffer was filling up to a size that does not fit."
    assert small.fix == "Lower the capacity of `replay`, or store its entries in a smaller type."


@pytest.mark.parametrize(
    ("advice", "fix"),
    [
        (
            "lower the capacity of this deque.",
            "Lower the capacity of `replay`, or store its entries in a smaller type.",
        ),
        ("use fewer rounds.", "Use fewer rounds."),
    ],
)
def test_what_did_not_fit_is_not_told_to_do_nothing_if_it_fits(advice, fix):
    finding = leak(
        kind="filling", cause="It fills.", fix=f"Nothing, if it fits; otherwise {advice}"
    )
    found = post_mortem_of(mixed()[0], process_report(1, "main", findings=[finding]))
    assert (found.cause, found.fix) == ("It fills. That does not fit.", fix)


@pytest.mark.parametrize(
    ("mappings", "resource", "limit"),
    [
        (Limit("vm.max_map_count", 65530, 65529), "mappings", "65,530 (vm.max_map_count)"),
        (None, "memory", "2 GiB (cgroup)"),
    ],
)
def test_running_out_of_mappings_is_not_called_memory(mappings, resource, limit):
    ending = Ending(1, 21, raised=Raised("OSError", site(7), "memory", mappings=mappings))
    found = explain_ending(recorded(lambda _: 300, 20), ending, REPORT)
    headline, of_limit, *_ = text.diagnosis(replace(REPORT, out_of_memory=found)).splitlines()
    assert headline.startswith(f"leakwatch: out of {resource} in main")
    assert limit in of_limit


def test_the_exact_message():
    found = explain_ending(evaluation(lines=[line(7, 1500)]), KILLED._replace(kill_count=4), REPORT)
    assert text.diagnosis(replace(REPORT, out_of_memory=found)).splitlines() == [
        "leakwatch: out of memory in main (pid 1) at step 300: one phase needed more than the steps before it",
        "  limit    2 GiB (cgroup), last seen with 1.9 GiB in use",
        "  at       train.py:7 in work    kept.append(x)",
        "  1.5 GiB  train.py:7 in work    kept.append(x)",
        "  480 MiB  the rest",
        "  cause    The steps had been fitting, and then one phase or batch needed more.",
        f"  fix      {found.fix}",
        "  evidence The cgroup's count of kills for lack of memory went up.",
    ]
