"""Whose fault a leak is, and what its reader is told to do, on made-up evidence."""

from dataclasses import replace

import pytest

from benchmarks.made_up import MIB, leak, process_report
from leakwatch.analysis.forecast import Pace
from leakwatch.analysis.ignoring import is_ignored
from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.known_leaks import with_known_leak
from leakwatch.analysis.leaks.verdict import decide
from leakwatch.analysis.merge import merge
from leakwatch.libraries.known_leaks import KNOWN_LEAKS
from leakwatch.libraries.library import KnownLeak
from leakwatch.model.readings import (
    Blocks,
    Call,
    CalledPackages,
    Cycle,
    Holder,
    Inspection,
    Line,
    Moment,
)
from leakwatch.outputs.text import message
from leakwatch.report import Finding, Frame, Limit, Node, Package, Report, Site, Vitals

SOLVER, WRAPPER, ARRAYS = (Package(name, "1.2.0") for name in ("solver", "wrapper", "arrays"))
GROWTH = Growth(Moment(0), Moment(20, 100), 0, 20 * MIB, MIB, MIB / 5, 0.1, 10)
LINE = Frame("/app/train.py", 7, "step")
LOST = {Line(LINE.file, LINE.line): Blocks(native_bytes=MIB, lost_bytes=MIB)}


def finding_of(kind, called=(), native=(), holder=None, seen=None, **more):
    """`called` are the functions beneath the user's line, innermost first, each with its package."""
    frames = [Frame(f"/site-packages/{it.name}/core.py", 1, function) for it, function in called]
    site = Site(LINE.file, LINE.line, LINE.function, bytes=MIB, stack=(*frames, LINE))
    beneath = CalledPackages(tuple(native), tuple(dict.fromkeys(package for package, _ in called)))
    seen = {"blocks": LOST if kind == "unowned" else {}, **(seen or {})}
    lines, seen = frozenset([Line(LINE.file, LINE.line)]), Inspection(**seen)
    known = {"holder": holder, "inspection": seen, "beneath": beneath, **more}
    return decide(Evidence(kind, GROWTH, lines, (site,), **known))


def call(line, package, extension="core.so"):
    return Call(Site(LINE.file, line, "step", action="keeps"), "", extension, package)


def test_lost_native_memory_is_put_down_to_the_package_that_asked_for_it():
    finding = finding_of("native", [(WRAPPER, "solve")], [SOLVER], seen={"blocks": LOST})
    assert message([finding]).splitlines()[2:] == [
        "  package  solver 1.2.0",
        "  cause    No pointer leads to this memory any more: native code in solver 1.2.0 "
        "has lost it.",
        "  fix      Upgrade solver from 1.2.0, or wrapper 1.2.0, through which you call it; if its "
        "newest release does this too, report it upstream with the stacks in leakwatch's report.",
    ]
    assert Report.from_dict(Report(findings=(finding,)).to_dict()).findings == (finding,)


def test_a_library_that_no_package_installed_is_not_put_down_to_its_caller():
    finding = finding_of("native", [(WRAPPER, "render")], seen={"blocks": LOST})
    assert (finding.package, "Upgrade" in finding.fix) == (None, False)


def test_the_call_that_kept_lost_objects_comes_before_the_line_that_made_them():
    finding = finding_of("unowned", native=[ARRAYS], seen={"keepers": (call(9, SOLVER),)})
    assert (finding.package, [each.line for each in finding.sites]) == (SOLVER, [9, 7])
    assert [row.split()[:2] for row in message([finding]).splitlines()[1:3]] == [
        ["kept", "at"],
        ["made", "at"],
    ]
    assert all(is_ignored(finding, [f"train.py:{line}"]) for line in (7, 9))


def test_where_no_call_was_seen_to_keep_them_those_that_were_handed_them_are_named():
    handed = (call(8, SOLVER), call(9, WRAPPER), call(10, None, extension=""))
    finding = finding_of("unowned", native=[ARRAYS], seen={"handed_to": handed})
    assert "handed to solver 1.2.0 and wrapper 1.2.0, which may" in finding.cause
    assert (finding.package, [each.line for each in finding.sites]) == (None, [7, 8, 9])


def test_objects_that_never_reached_python_were_lost_by_the_extension_that_it_called():
    assert finding_of("unowned", native=[ARRAYS, SOLVER]).package == SOLVER


def test_objects_that_native_code_may_still_keep_are_no_reason_to_upgrade():
    finding = finding_of("unowned", seen={"keepers": (call(9, SOLVER),), "blocks": {}})
    assert (finding.package, finding.lost, "Upgrade" in finding.fix) == (None, None, False)
    assert "in this call to solver 1.2.0" in finding.cause
    assert "cannot be told" in finding.cause


def test_the_users_own_extension_is_told_what_to_look_for():
    finding = finding_of("unowned", seen={"keepers": (call(9, None, "mine.so"),)})
    assert (finding.package, finding.fix) == (None, "Look for a missing `Py_DECREF` in mine.so.")


ITS_LIST = Holder("Env.handlers", "list", ((".handlers", "list"),), packages=(SOLVER,))


@pytest.mark.parametrize(
    ("called", "holder", "package"),
    [
        ([(SOLVER, "reset")], ITS_LIST, SOLVER),
        ([(SOLVER, "add_handler")], ITS_LIST, None),  # it was asked to
        ([], ITS_LIST, None),  # the user made what is in it
        ([(SOLVER, "reset")], replace(ITS_LIST, stored_at=(Site("a.py", 1, "f"),)), None),
        ([(SOLVER, "reset")], replace(ITS_LIST, packages=()), None),
        ([(SOLVER, "reset")], replace(ITS_LIST, packages=(ARRAYS, SOLVER)), SOLVER),
    ],
)
def test_a_container_is_a_packages_fault_only_if_it_fills_its_own_unasked(called, holder, package):
    assert finding_of("retained", called, holder=holder).package == package


@pytest.mark.parametrize(
    ("allocating", "storing", "told"),
    [
        ([7], [9], [(7, "allocates"), (9, "stores")]),
        ([7, 8, 9], [9], [(7, "allocates"), (9, "stores"), (8, "allocates")]),
        ([7], [7, 9], [(7, "allocates")]),
    ],
)
def test_the_line_that_stores_comes_second_unless_it_is_the_first(allocating, storing, told):
    stores = tuple(Site("a.py", line, "f", action="stores") for line in storing)
    sites = tuple(Site("a.py", line, "f") for line in allocating)
    holder = Holder("kept", "list", stored_at=stores)
    finding = decide(Evidence("retained", GROWTH, sites=sites, holder=holder))
    assert [(site.line, site.action) for site in finding.sites] == told


def test_nobody_is_told_to_empty_a_container_that_only_native_code_can_name():
    holder = Holder("model.table.<Pool>", "dict", packages=(SOLVER,))
    fix = finding_of("retained", [(SOLVER, "read")], holder=holder).fix
    assert fix.startswith("Now and then, remake `model.table`, or its owner; ")


def test_compiling_again_and_again_is_the_callers_doing():
    jax, frames = Package("jax", "1.0"), frozenset([Frame("/jax/_src/pjit.py", 1, "cache_miss")])
    finding = finding_of("native", [(jax, "cache_miss")], [jax], frames=frames)
    assert (finding.package, "jax.clear_caches()" in finding.fix) == (None, True)


@pytest.mark.parametrize("package", [SOLVER, None])
def test_a_cycle_is_named_and_is_the_fault_of_whoever_has_its_class(package):
    finding = finding_of("garbage", seen={"cycle": Cycle("Clip.draw.__self__", package)})
    assert (finding.package, finding.cycle) == (package, "Clip.draw.__self__")
    assert "`Clip.draw.__self__`" in finding.cause
    assert "gc.collect()" in finding.fix


@pytest.mark.parametrize(("function", "package"), [("evaluate", WRAPPER), ("__init__", None)])
def test_workers_are_the_users_to_close_if_the_user_constructs_their_owner(function, package):
    called = [(SOLVER, "__init__"), (WRAPPER, function)]
    assert finding_of("processes", called).package == package


@pytest.mark.parametrize(
    ("holder", "measured", "mebibytes"),
    [
        ({"deep_bytes": 50 * MIB, "shared_bytes": 20 * MIB}, {}, 30),
        ({"deep_bytes": 26_000 * MIB}, {"process_bytes": 400 * MIB}, 400),
        ({"deep_bytes": MIB, "owns_native": True}, {}, 200),
        ({"deep_bytes": MIB, "owns_native": True}, {"process_gain": 27 * MIB}, 27),
        ({"deep_bytes": MIB, "owns_native": True, "entries_per_second": None}, {}, 20),
    ],
)
def test_a_holders_size_is_what_only_it_keeps_and_no_more_than_was_measured(
    holder, measured, mebibytes
):
    frames = replace(Holder("frames", "list", length=1000, entries_per_second=5), **holder)
    finding = finding_of("retained", holder=frames, **measured)
    assert finding.holder_detail.bytes == mebibytes * MIB


KNOWN = KnownLeak(
    "Sol_ver", "1.2", "1.10.1", "https://a.example/1", "it leaks", ("native",), ("solve",)
)


@pytest.mark.parametrize(
    ("version", "function", "is_known"),
    [
        ("1.2.0", "solve", True),
        ("1.9.3+cpu", "solve", True),
        ("1.10.0rc1", "solve", True),
        ("1.10.1", "solve", False),
        ("1.1.9", "solve", False),
        ("unknown", "solve", False),
        ("1.2.0", "render", False),
    ],
)
def test_a_known_leak_needs_its_releases_and_its_sign(version, function, is_known):
    finding = finding_of("native", [(WRAPPER, function)])
    told = with_known_leak(finding, [Package("sol-ver", version)], [KNOWN])
    assert (told.link, "1.10.1 or later" in told.fix) == (KNOWN.link * is_known or None, is_known)


@pytest.mark.parametrize("known", KNOWN_LEAKS, ids=lambda known: known.link)
def test_each_known_leak_matches_its_first_release_and_not_its_fixed_one(known):
    site = Site("a.py", 1, "f", native_stack=known.signs[:1])
    finding = Finding("leak", known.kinds[0], sites=(site,))
    links = [
        with_known_leak(finding, [Package(known.package, version)], [known]).link
        for version in (known.first, known.fixed)
    ]
    assert links == [known.link, None]


# By the end of each link, as measured with no tool on Python 3.11: the last release before the leak
# (None if the oldest with a wheel has it), the oldest and the newest that leak, and the first
# after those that has not been withdrawn.
MEASURED = {
    "numpy/issues/30508": ("2.3.5", "2.4.0", "2.4.0", "2.4.1"),
    "arrow/issues/37989": (None, "10.0.1", "15.0.2", "16.0.0"),
    "Gymnasium/issues/1377": (None, "0.26.1", "1.1.1", "1.2.0"),
    "transformers/issues/28469": ("4.35.2", "4.36.0", "4.54.1", "4.55.0"),
    "PettingZoo/pull/1218": (None, "1.22.3", "1.24.3", "1.24.4"),
    "pydantic/issues/8397": ("2.10.1", "2.11.0", "2.14.5", "2.14.6"),
    "msgspec/issues/379": ("0.14.0", "0.14.1", "0.14.1", "0.14.2"),
    "multidict/issues/1131": ("6.2.0", "6.3.0", "6.3.2", "6.4.2"),
    "protobuf/issues/14571": ("3.20.3", "4.21.0", "4.24.4", "4.25.0"),
    "scipy/pull/23563": ("1.15.3", "1.16.0", "1.16.1", "1.16.2"),
    "scikit-learn/pull/34256": (None, "1.1.3", "1.9.0", "1.9.1"),
    "tokenizers/issues/1539": (None, "0.13.2", "0.20.3", "0.21.0"),
    "ultrajson/issues/631": (None, "5.5.0", "5.12.0", "5.12.1"),
    "pandas/pull/62210": (None, "1.5.0", "2.3.2", "2.3.3"),
    "pandas/pull/58733": (None, "1.5.0", "2.3.3", "3.0.0"),
}


@pytest.mark.parametrize("known", KNOWN_LEAKS, ids=lambda known: known.link)
def test_each_known_leak_spans_the_releases_that_were_measured_to_leak(known):
    before, oldest, newest, mended = MEASURED[known.link.split("/", 4)[-1]]
    site = Site("a.py", 1, "f", native_stack=known.signs[:1])
    finding = Finding("leak", known.kinds[0], sites=(site,))

    def told(version):
        return with_known_leak(finding, [Package(known.package, version)], [known])

    for version in (oldest, newest) if before else ("0.1", oldest, newest):
        assert f"to {mended} or later" in told(version).fix
    for version in filter(None, (before, mended, "0.0.0", "unknown")):
        assert told(version).link is None


def piling(children, earlier=()):
    """A new worker every two seconds, with four pipes, a thread and a few objects."""
    at = {"sites": (Site(LINE.file, LINE.line, LINE.function),), "per_step": None, "holder": None}
    findings = [
        leak(kind="descriptors", per_second=2, id=1, **at),
        leak(kind="threads", per_second=0.5, id=2, **at),
        leak(kind="retained", per_second=MIB / 10, id=3, **at),
        leak(kind="processes", per_second=0.5, id=4, size=10, **at),
        leak(kind="retained", per_second=MIB, id=5),
    ]
    main = process_report(1, "main", findings=findings)
    main = replace(main, nodes=(Node(None, Limit("cgroup", 1200 * MIB, 0)),))
    workers = [process_report(pid, "other") for pid in range(2, 2 + children)]
    vitals = Vitals(500 * MIB, 400 * MIB, private_bytes=10 * MIB)
    workers = [replace(it, processes=(replace(it.processes[0], vitals=vitals),)) for it in workers]
    return merge([main, *workers], pace=Pace(), earlier=earlier)


def test_workers_that_pile_up_are_one_finding_with_their_memory_in_the_forecast():
    report = piling(children=12)
    assert [each.id for each in report.findings] == [4, 5]
    assert (report.findings[0].bytes_per_second, report.findings[0].descriptors_per_second) == (
        5 * MIB,
        2,
    )
    assert report.forecast.seconds == pytest.approx(200)


def test_their_memory_is_not_forgotten_as_they_end_with_the_run():
    assert piling(0, piling(12).findings).findings[0].bytes_per_second == 5 * MIB
