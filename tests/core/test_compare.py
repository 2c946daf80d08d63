"""`leakwatch compare` on made-up reports."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from leakwatch.analysis.compare.comparison import compare
from leakwatch.analysis.compare.lines import match_lines
from leakwatch.cli import main
from leakwatch.cli.common import Failure
from leakwatch.cli.compare import read_allowance
from leakwatch.model.comparison import (
    WHOLE_JOB,
    Allowance,
    Change,
    Comparison,
    Difference,
    LeakChange,
)
from leakwatch.model.readings import MIB
from leakwatch.outputs.comparison_text import comparison_text
from leakwatch.report import (
    Breakdown,
    Finding,
    OutOfMemory,
    Package,
    Peak,
    Process,
    Report,
    Site,
    Usage,
    Use,
    Vitals,
)
from leakwatch.run.child_peaks import take_unseen
from tests.programs import ROOT

FIVE_PERCENT = Allowance(share=0.05)
RELEASED = ROOT / "tests" / "core" / "released"


def line(source, mib=0, number=10, file="/a/train.py", function="main", **more):
    return Site(file, number, function, bytes=round(mib * MIB), source=source, **more)


DATA, EXTRA = line("data = load()", 100), line("extra = data.copy()", 40, 11)


def process(*lines, mib=300, role="main", pid=1, mapped=100, inherited=0, labels=(), **parts):
    """`mib` is what it has beside its lines."""
    size = round(mib * MIB) + sum(it.bytes for it in lines)
    vitals = Vitals(size, size - mapped * MIB)
    it = Process(pid, role, vitals=vitals, level_bytes=vitals.anonymous_bytes, **dict(labels))
    parts = {name: amount * MIB for name, amount in parts.items()}
    breakdown = Breakdown(lines, mapped * MIB, inherited_bytes=inherited * MIB, **parts)
    return it, Peak(pid=pid, process=it.name, bytes=size, time=1.0, breakdown=breakdown)


def worker(*lines, pid=2, own=2, inherited=200, role="loader worker", **labels):
    size = inherited + own + 20
    labels = {"alive": False, **labels}
    return process(
        *lines, mib=size, role=role, pid=pid, mapped=20, inherited=inherited, labels=labels
    )


def report(*members, gpu=None, **more):
    processes, peaks = zip(*(members or [process(DATA)]), strict=True)
    if gpu:
        size = sum(use.bytes for use in gpu)
        peaks += (Peak("gpu", more.pop("device", "cuda:0"), 1, "main", bytes=size, uses=gpu),)
    facts = {"state": "finished", "step": 100, "started": 0.0, "updated": 10.0, **more}
    return Report(processes=processes, peaks=peaks, **facts)


def failing(before, after, allowance=FIVE_PERCENT):
    return {it.process: it for it in compare(before, after, allowance).peaks if it.fails}


def words(before, after, allowance=FIVE_PERCENT):
    return comparison_text(compare(before, after, allowance), ("a", before), ("b", after))


# Lines


@pytest.mark.parametrize(
    "moved",
    [
        {"line": 99},
        {"file": "/elsewhere/train.py"},
        {"file": "C:\\work\\renamed.py", "line": 3},
        {"function": "load_everything", "file": "/b/data.py"},
        {"source": "data=load( 'train' )  # all of it"},
        {"source": 'data = load("train", cache=True)'},
        {"source": "data = read_everything()"},
    ],
)
def test_a_line_is_the_same_one_after_it_has_moved_or_been_edited(moved):
    old, other = line('data = load("train")'), line("labels = load_labels()", number=11)
    assert match_lines([other, old], [replace(old, **moved), other]) == {0: 1, 1: 0}


def test_a_new_line_in_the_place_of_an_old_one_is_another_line():
    assert match_lines([line("x = np.ones(1000)")], [line("y = np.ones(1000)")]) == {}
    assert match_lines([line("model.fit(x, y)")], [line("cache.append(batch)")]) == {}


def test_of_two_lines_with_one_text_the_one_of_the_same_size_is_the_old_one():
    old = line("kept.append(batch)", 10, 20)
    assert match_lines([old], [replace(old, bytes=40 * MIB), replace(old, line=30)]) == {1: 0}


SIZES = st.lists(st.integers(5, 200), min_size=1, max_size=8)


def program(sizes, file="/a/train.py", shift=0):
    return [line(f"part{at} = make()", mib, at + 1 + shift, file) for at, mib in enumerate(sizes)]


@given(SIZES, st.integers(0, 9), st.randoms(), st.floats(-0.015, 0.015), st.integers(0, 90))
def test_the_same_code_passes_wherever_it_has_moved(sizes, shift, random, jitter, fewer_mapped):
    moved = program(sizes, "/b/renamed.py", shift)
    random.shuffle(moved)
    mib = 300 + jitter * 200 - fewer_mapped
    before = report(process(*program(sizes)))
    after = report(process(*moved, mib=mib, mapped=100 - fewer_mapped, pid=77))
    for runs in ((before, after), (after, before)):
        found = compare(*runs, Allowance(share=0))
        assert (found.verdict, [it.changes for it in found.peaks]) == ("pass", [()])


@given(SIZES, st.integers(0, 9), st.data())
def test_a_tenth_more_fails_and_its_line_comes_first(sizes, shift, data):
    grown, at = [*sizes, 0], data.draw(st.integers(0, len(sizes)))
    grown[at] += (300 + sum(sizes)) / 10
    before = report(process(*program(sizes)))
    after = report(process(*program(grown, "/b/renamed.py", shift)))
    peak = failing(before, after)["main"]
    first = peak.changes[0]
    assert (first.site.line, first.growth) == (at + 1 + shift, pytest.approx(peak.growth, abs=9))
    assert (first.site_before is None) == (at == len(sizes))
    assert sum(it.growth for it in peak.changes) == peak.growth
    back = compare(after, before, FIVE_PERCENT)
    assert (back.verdict, back.peaks[0].growth) == ("pass", -peak.growth)


def test_the_text_of_a_regression():
    moved = replace(DATA, bytes=112 * MIB, line=31, file="/b/fit.py")
    after = report(process(moved, replace(EXTRA, line=32, file="/b/fit.py")))
    after = replace(after, usage=(Usage(pid=1, uses=(Use(0, None, "data", (moved,)), Use(0))),))
    assert words(report(), after).splitlines()[:8] == [
        "leakwatch: regression: the peak of main grew by 52 MiB (13.0%), mostly at fit.py:32 in "
        "main, which is over the 5% allowed",
        "  A  a: finished after 10 s, at step 100",
        "  B  b: finished after 10 s, at step 100",
        "",
        "peak              A            B",
        "  main      400 MiB      452 MiB  +52 MiB (+13.0%), too much",
        "        +40 MiB  fit.py:32 in main    extra = data.copy()",
        "        +12 MiB  data, from fit.py:31 in main (in A, train.py:10 in main)    data = load()",
    ]


def test_growth_in_no_line_fails_and_blames_none():
    said = words(report(), report(process(replace(DATA, bytes=101 * MIB), mib=340)))
    assert "regression" in said and "no line or holder can be named" in said
    assert "train.py" not in said


@pytest.mark.parametrize(("mib", "is_named"), [(115, False), (140, True)])
def test_a_line_of_small_blocks_is_named_only_beyond_the_error_of_its_samples(mib, is_named):
    it, peak = process(replace(DATA, bytes=mib * MIB), mib=440 - mib, imported_bytes=220)
    after = report((it, replace(peak, breakdown=replace(peak.breakdown, sampled=(0,)))))
    (change,) = failing(report(process(DATA, imported_bytes=200)), after)["main"].changes
    assert (bool(change.site), change.kind) == (is_named, None)


def test_data_from_before_the_watch_is_named_by_its_holder_and_the_line_that_assigns_it():
    def run(mib, number):
        at = line("images = load()", number=number, action="stores")
        uses = Use(mib * MIB, holder="images", assigned_at=at), Use(0)
        older = process(mib=300 + mib, older_bytes=200 + mib)
        return report(older, usage=(Usage(pid=1, uses=uses),))

    (change,) = failing(run(50, 5), run(100, 9))["main"].changes
    assert (change.growth, change.holder, change.site.line) == (50 * MIB, "images", 9)
    (unknown,) = failing(replace(run(50, 5), usage=()), run(100, 9))["main"].changes
    assert (unknown.kind, unknown.site) == ("older", None)


# What counts


@pytest.mark.parametrize(
    "grown", [{"mib": 400, "mapped": 200}, {"mib": 330, "leakwatch_bytes": 30}]
)
def test_mapped_files_and_leakwatchs_own_memory_do_not_count(grown):
    after = report(process(DATA, **grown))
    assert not failing(report(), after, Allowance(bytes=0))
    assert "not counted" in words(report(), after)


def test_a_high_estimate_of_leakwatchs_own_memory_makes_no_regression():
    assert not failing(report(process(DATA, leakwatch_bytes=30)), report())


def test_a_line_is_named_though_the_peak_came_when_it_had_freed_its_blocks():
    def run(mib):
        it, peak = process(DATA, mib=300 + mib)
        fullest = DATA, line("loss = model(batch)", mib, 12)
        return report((it, replace(peak, breakdown=replace(peak.breakdown, fullest_lines=fullest))))

    (change,) = failing(run(50), run(100))["main"].changes
    assert (change.site.line, change.growth) == (12, 50 * MIB)


@pytest.mark.parametrize(
    ("lines", "holes_mib", "free_mib", "growth_mib"),
    [
        ([], 50, 80, 0),
        ([], -50, 80, 0),
        ([], 50, 10, 40),
        ([], 150, 200, 90),
        ([Site(None, None, None, "libpool.so", 40 * MIB)], -40, 80, 0),
        ([EXTRA], 30, 80, 40),
        ([EXTRA], -45, 80, 40),
    ],
)
def test_the_allocators_holes_neither_make_a_regression_nor_hide_one(
    lines, holes_mib, free_mib, growth_mib
):
    before = report(process(DATA, free_bytes=free_mib))
    after = report(process(DATA, *lines, mib=300 + holes_mib, free_bytes=free_mib))
    assert compare(before, after).peaks[0].growth == growth_mib * MIB


def test_shared_memory_counts_but_only_once_in_the_whole_job():
    def run(mib):
        roles = ("main", "a", "b")
        sizes = {"mib": 300 + mib, "shared_bytes": mib}
        return report(*(process(role=it, pid=pid, **sizes) for pid, it in enumerate(roles)))

    assert failing(run(0), run(100))[WHOLE_JOB].growth == 100 * MIB


def test_a_tenth_of_a_tiny_helper_is_noise():
    before, after = (
        report(process(DATA), process(mib=mib, mapped=5, role="other", pid=2)) for mib in (10, 11.5)
    )
    assert not failing(before, after, Allowance(share=0))


def test_a_line_is_no_noise_however_large_the_process():
    before, allowance = report(process(DATA, mib=20_000)), Allowance(bytes=20 * MIB)
    assert failing(before, report(process(DATA, EXTRA, mib=20_000)), allowance)
    assert not failing(before, report(process(DATA, mib=20_040)), allowance)


def test_the_allowance_decides_and_without_one_no_peak_fails():
    after = report(process(DATA, EXTRA))
    allowances = [Allowance(share=0.09), Allowance(bytes=39 * MIB)]
    allowances += [Allowance(share=0.1), Allowance(bytes=40 * MIB), None]
    verdicts = [compare(report(), after, it).verdict for it in allowances]
    assert verdicts == ["regression"] * 2 + ["pass"] * 3
    assert "but the peak of main grew by 40 MiB" in words(report(), after, None)


# Workers and ranks


def with_workers(*workers, at_once=2):
    return report(process(DATA, labels={"most_workers": at_once}), *workers)


@pytest.mark.parametrize(
    "seen",
    [
        [],
        [worker()],
        [worker(inherited=120)],
        [worker(index=0), worker(pid=3, index=1, own=4), worker(pid=4)],
    ],
)
def test_it_does_not_matter_which_brief_workers_were_seen(seen):
    usual = with_workers(worker(index=0), worker(pid=3, index=1))
    assert not failing(usual, with_workers(*seen), Allowance(share=0))
    assert not failing(with_workers(*seen), usual, Allowance(share=0))


def test_it_does_not_matter_which_worker_got_the_large_sample():
    before = with_workers(worker(EXTRA, index=0), worker(pid=3, index=1))
    assert not failing(before, with_workers(worker(index=0), worker(EXTRA, pid=3, index=1)))


def test_it_does_not_matter_whether_a_brief_helper_was_seen():
    helper = worker(pid=5, own=1, role="other", command="python")
    runs = with_workers(worker(EXTRA), at_once=4), with_workers(worker(EXTRA), helper, at_once=4)
    assert not failing(*runs) and not failing(*runs[::-1])


def test_a_workers_batches_do_not_count_if_the_other_run_could_not_tell_them_from_files():
    it, peak = worker(own=42)
    unseen = (
        replace(it, vitals=None),
        replace(peak, breakdown=replace(peak.breakdown, mapped_bytes=60 * MIB)),
    )
    seen = it, replace(peak, breakdown=replace(peak.breakdown, shared_bytes=40 * MIB))
    assert not failing(with_workers(unseen), with_workers(seen))


def test_a_pools_workers_match_under_any_of_their_names():
    before = with_workers(worker(EXTRA, role="other", command="ForkPoolWorker-7"))
    after = with_workers(worker(EXTRA, role="other", command="train.py"))
    peaks = compare(before, after).peaks
    assert {(it.process, it.growth) for it in peaks} == {("main", 0), ("worker", 0), (WHOLE_JOB, 0)}


@pytest.mark.parametrize("seen_before", [[], [worker()]])
def test_growth_in_a_worker_fails_with_its_line(seen_before):
    found = failing(with_workers(*seen_before), with_workers(worker(EXTRA)))
    assert [(it.changes[0].site, name) for name, it in found.items()] == [
        (EXTRA, "loader worker"),
        (EXTRA, WHOLE_JOB),
    ]


def test_a_workers_older_data_is_named_by_no_more_than_it_must_have_grown():
    def run(mib, holders):
        it, peak = worker(own=mib)
        parts = replace(peak.breakdown, older_bytes=mib * MIB, holders=holders)
        return with_workers((it, replace(peak, breakdown=parts)))

    holders = Use(60 * MIB, holder="env.map"), Use(10 * MIB, holder="env.tiles")
    (change,) = failing(run(20, None), run(70, holders))["loader worker"].changes[:1]
    assert (change.holder, change.growth) == ("env.map", 40 * MIB)


def test_what_the_parent_gains_is_not_blamed_on_its_forked_workers():
    after = report(process(DATA, EXTRA, labels={"most_workers": 2}), worker(inherited=240))
    found = failing(with_workers(worker()), after)
    assert {name: it.growth for name, it in found.items()} == dict.fromkeys(
        ("main", WHOLE_JOB), 40 * MIB
    )


def test_a_little_in_each_of_many_workers_fails_the_whole_job():
    small = replace(EXTRA, bytes=8 * MIB)
    found = failing(with_workers(worker(), at_once=8), with_workers(worker(small), at_once=8))
    assert [(name, it.changes[0].growth) for name, it in found.items()] == [(WHOLE_JOB, 64 * MIB)]


def test_more_workers_fail_the_whole_job():
    before, after = (with_workers(worker(own=20), at_once=count) for count in (2, 8))
    assert failing(before, after).keys() == {WHOLE_JOB}
    assert "+120 MiB  loader worker: 8 at once, and 2 before" in words(before, after)


def test_one_more_forked_worker_costs_the_pages_that_it_copies():
    it, peak = worker(own=0)
    seen = replace(it, vitals=replace(it.vitals, private_bytes=12 * MIB)), peak
    found = failing(with_workers(seen, at_once=4), with_workers(seen, at_once=12))
    assert found[WHOLE_JOB].growth == 96 * MIB


def test_pages_that_workers_copy_from_their_parent_count():
    def run(private_mib, *findings):
        it, peak = worker(index=0, alive=True)
        it = replace(it, vitals=replace(it.vitals, private_bytes=private_mib * MIB))
        return replace(with_workers((it, peak)), findings=findings)

    copying = Finding("bounded", "copy_on_write", pid=2)
    assert not failing(run(140), run(142, copying))
    assert failing(run(10), run(150, copying))["loader worker"].changes[0].kind == "inherited"


def test_it_is_chance_if_just_one_worker_copies_many_pages():
    def copying(private_mib, pid):
        it, peak = worker(pid=pid, index=pid)
        return replace(it, vitals=replace(it.vitals, private_bytes=private_mib * MIB)), peak

    after = with_workers(worker(pid=2), copying(90, 3))
    after = replace(after, findings=(Finding("bounded", "copy_on_write", pid=3),))
    assert not failing(with_workers(copying(10, 2), copying(10, 3)), after)


def test_one_rank_of_many_is_found_and_the_text_stays_short():
    def run(host, leaking):
        ranks = [
            process(DATA, *[EXTRA] * (rank == leaking), labels={"rank": rank, "node": node})
            for rank in range(64)
            if (node := f"{host}{rank}")
        ]
        return report(*((it, replace(peak, node=it.node)) for it, peak in ranks))

    before, after = run("a", None), run("b", 41)
    assert failing(before, after).keys() == {"rank 41 main"}
    assert len(words(before, after).splitlines()) < 40


def test_a_scripts_programs_match_when_renamed_and_do_not_add_up():
    def run(*names):
        sizes = zip(names, (900, 300, 200), strict=False)
        return report(*(process(mib=mib, pid=mib, labels={"command": name}) for name, mib in sizes))

    found = compare(run("train.py", "test.py"), run("fit.py", "test.py", "plot.py"), FIVE_PERCENT)
    assert found.verdict == "pass"
    assert {it.process: it.before for it in found.peaks}["main (fit.py)"] == 900 * MIB


# GPUs


def on_gpu(activations_mib, **more):
    made = line("loss = model(batch)", activations_mib)
    uses = Use(made.bytes, "activations", sites=(made,)), Use(50 * MIB, "parameters", "model")
    return report(gpu=(*uses, Use(0)), **more)


def test_a_gpus_peak_is_compared_by_line_on_whichever_card():
    assert not failing(on_gpu(50), on_gpu(50.5, device="cuda:3"), Allowance(share=0))
    peak = failing(on_gpu(50), on_gpu(60, device="cuda:3"))["main"]
    (change,) = peak.changes
    assert (peak.device, change.role, change.growth) == ("cuda:3", "activations", 10 * MIB)
    assert change.site.source == "loss = model(batch)"


# Leaks

LEAK = Finding(
    "leak", "retained", pid=1, process="main", per_step=1000, size=10 * MIB, sites=(EXTRA,)
)
MOVED_LEAK = replace(LEAK, sites=(replace(EXTRA, line=50, file="/b/fit.py"),), holder="kept")


@pytest.mark.parametrize(
    ("before", "after", "states"),
    [
        ([], [LEAK], ["new"]),
        ([LEAK], [], ["gone"]),
        ([LEAK], [MOVED_LEAK], ["both"]),
        ([replace(LEAK, sites=(), kind="unexplained")], [LEAK], ["both"]),
        ([replace(LEAK, sites=(), per_step=10)], [LEAK], ["new", "gone"]),
        ([replace(LEAK, verdict="undecided")], [MOVED_LEAK], ["unclear"]),
        ([replace(LEAK, verdict="bounded")], [MOVED_LEAK], ["new"]),
        ([LEAK], [LEAK, replace(LEAK, sites=(DATA,))], ["new", "both"]),
        ([LEAK], [LEAK, replace(LEAK, kind="descriptors")], ["new", "both"]),
        ([], [replace(LEAK, verdict="bounded")], []),
    ],
)
def test_only_a_new_leak_fails(before, after, states):
    runs = report(findings=tuple(before)), report(findings=tuple(after))
    found = compare(*runs)
    assert [it.state for it in found.leaks] == states
    assert (found.verdict == "regression") == ("new" in states)
    assert ("a new suspected leak" in words(*runs)) == ("new" in states)


@pytest.mark.parametrize(("gained_mib", "state"), [(9, "unclear"), (1, "new")])
def test_a_leak_is_not_new_if_the_earlier_run_rose_as_much(gained_mib, state):
    rising = process(DATA, labels={"rising": True, "gained_bytes": gained_mib * MIB})
    assert compare(report(rising), report(findings=(LEAK,))).leaks[0].state == state


# Runs that cannot be compared

DEATH = {"out_of_memory": OutOfMemory("memory", "size", process="main"), "state": "killed"}
HIGHER = process(DATA, EXTRA)
NO_STEPS = {"step": None}
TWO_RANKS = report(*(process(pid=rank, labels={"rank": rank}) for rank in (0, 1)))


@pytest.mark.parametrize(
    ("before", "after", "verdict", "said"),
    [
        (report(), report(step=1000), "incomparable", "A made 100 steps and B 1,000"),
        (report(), report(HIGHER, step=1000), "incomparable", "lengths are very different"),
        (report(), report(step=10), "incomparable", "lengths are very different"),
        (report(), report(step=None), "incomparable", "A made 100 steps and B 0"),
        (report(), report(HIGHER, step=10), "regression", "lengths are very different"),
        (report(), report(step=50), "pass", "A made 100 steps, and B made 50"),
        (report(**NO_STEPS), report(updated=60, **NO_STEPS), "incomparable", "10 s and B 60 s"),
        (report(updated=1, **NO_STEPS), report(updated=4, **NO_STEPS), "pass", "passed"),
        (report(), report(state="running"), "incomparable", "B is still running"),
        (report(), report(state="killed"), "incomparable", "B was killed"),
        (report(), report(HIGHER, state="killed"), "regression", "B was killed"),
        (report(state="killed"), report(), "incomparable", "A was killed"),
        (report(state="silent"), report(HIGHER), "incomparable", "A has stopped reporting"),
        (report(), report(step=1, **DEATH), "regression", "regression: B ran out of memory"),
        (report(step=1, **DEATH), report(), "pass", "A ran out of memory"),
        (report(step=1, **DEATH), report(HIGHER), "incomparable", "A ran out of memory"),
        (report(**DEATH), report(**DEATH), "incomparable", "both runs ran out"),
        (report(), TWO_RANKS, "incomparable", "A has 1 rank and B has 2"),
        (on_gpu(50), report(), "incomparable", "A used a GPU and B did not"),
        (report(), report((Process(1, "main"), Peak())), "incomparable", "B ended before"),
    ],
)
def test_a_run_that_is_unlike_the_other_gets_only_an_answer_that_is_sure(
    before, after, verdict, said
):
    found = compare(before, after, FIVE_PERCENT)
    assert (found.verdict, said in words(before, after)) == (verdict, True)
    assert bool(found.peaks) != (verdict == "incomparable")


# The command


def command(before, after, *options):
    for name, run in (("a", before), ("b", after)):
        Path(name).mkdir(exist_ok=True)
        Path(name, "report.json").write_text(run.to_json())
    return CliRunner().invoke(main, ["compare", "a", "b", *options])


@pytest.mark.parametrize("form", [[], ["--json"], ["--markdown"]])
def test_the_status_is_the_same_in_every_form(form):
    runs = report(), report(HIGHER), report(step=5000)
    results = [command(report(), it, "--fail-over", "5%", *form) for it in runs]
    assert [it.exit_code for it in results] == [0, 1, 2]
    assert "cannot compare: their lengths" in results[2].stderr
    if form == ["--json"]:
        verdicts = [json.loads(it.stdout)["verdict"] for it in results]
        assert verdicts == ["pass", "regression", "incomparable"]


def test_a_folder_with_no_run_is_named():
    command(report(), report())
    result = CliRunner().invoke(main, ["compare", "a", "missing"])
    assert (result.exit_code, result.stderr) == (2, "leakwatch: there is no folder missing\n")


def test_the_users_text_stays_text():
    odd = line("x = '\x1b[2J\n````\n<img src=x> @team'", 40, file="/a/\x1b]0;title.py")
    result = command(report(), report(process(DATA, odd)), "--markdown")
    title, _, opening, *inside, closing = result.stdout.splitlines()
    assert (title, opening, closing) == ("### leakwatch: no new leak", "`````text", "`````")
    assert any("<img src=x>" in it for it in inside) and "\x1b" not in result.stdout


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["5%", "5 %", " 5.0% ", "+5%", "'5%'", "5 percent", "5%\r"], Allowance(share=0.05)),
        (["0%"], Allowance(share=0)),
        (["0", "0B"], Allowance(bytes=0)),
        (["200MiB", "200 mib", "200M", "200Mi", "209715200 bytes"], Allowance(bytes=200 * MIB)),
        (["200 MB", "0.2GB", "200,000 kB"], Allowance(bytes=200_000_000)),
    ],
)
def test_an_allowance_is_read_as_it_is_typed(texts, expected):
    assert {read_allowance(text) for text in texts} == {expected}


@pytest.mark.parametrize(
    "text",
    ["5", "0.05", "", "%", "-5%", "1,5%", "5%%", "5% 200MiB", "nan%", "2 XB", "9" * 400 + "G"],
)
def test_an_ambiguous_allowance_is_refused(text):
    with pytest.raises(Failure, match="such as 5% or a size such as 200MiB"):
        read_allowance(text)


@pytest.mark.parametrize(
    ("name", "note"),
    [("format-1", "last RSS stands in"), ("killed-format-1", "does not say what its peaks")],
)
def test_a_released_report_is_compared_as_far_as_it_can_be(name, note):
    old = replace(
        Report.from_dict(json.loads((RELEASED / name / "report.json").read_text())),
        state="finished",
    )
    size = old.processes[0].vitals.rss_bytes / MIB
    for factor, status in ((1, 0), (1.1, 1)):
        today = report(process(mib=factor * size), step=old.step)
        result = command(old, today, "--fail-over", "5%")
        assert (result.exit_code, note in result.stdout) == (status, True)


@pytest.mark.parametrize("record", [Comparison, Allowance, Difference, Change, LeakChange])
def test_every_key_is_documented(record):
    page = (ROOT / "docs" / "compare.md").read_text()
    assert [name for name in record.__dataclass_fields__ if f"`{name}`" not in page] == []


def test_a_note_names_the_versions_that_changed():
    before = report(python="3.11.7", packages=(Package("jax", "1"), Package("torch", "2.1")))
    after = report(python="3.11.7", packages=(Package("torch", "2.2"), Package("trl", "1")))
    assert compare(before, after).notes == ("These versions changed: torch 2.1 to 2.2.",)


def test_an_ended_worker_is_listed_from_its_record_unless_it_was_reported_otherwise(tmp_path):
    (record, *_) = RELEASED.glob("killed-format-1/.leakwatch.flight/*.record")
    stored, pids = json.loads(record.read_text()), [2**22 + 1, 2**22 + 2]
    for pid in pids:
        (tmp_path / f"{pid}.peak").write_text(json.dumps({**stored, "pid": pid}))
    found = take_unseen(str(tmp_path), seen=(), covered=pids[:1])
    assert [it.processes[0].pid for it in found] == pids[1:] and not any(tmp_path.iterdir())


def test_a_note_says_that_a_run_that_was_watched_from_outside_has_no_lines():
    (note,) = compare(report(), report(process(labels={"watched": "outside"}))).notes
    assert note.startswith("B was watched only from outside")
