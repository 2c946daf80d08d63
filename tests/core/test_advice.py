"""An upgrade is advised, and a package is named, only on evidence against it."""

from dataclasses import replace

import pytest

from benchmarks.made_up import MIB
from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.verdict import decide
from leakwatch.model.readings import (
    Blocks,
    CalledPackages,
    Cycle,
    Holder,
    Inspection,
    Line,
    Moment,
    NativeHolder,
)
from leakwatch.report import Frame, Package, Site

SOLVER = Package("solver", "1.2.0")
GROWTH = Growth(Moment(0), Moment(20, 100), 0, 20 * MIB, MIB, MIB / 5, 0.1, 10)
LINE = Line("/app/train.py", 7, "step")
LOST, KEPT = {"lost_bytes": MIB}, {"variables_bytes": MIB}
ITS_OBJECT = Holder("model", "Solver", is_native_container=True)
ITS_LIST = Holder("model.plans", "list", packages=(SOLVER,))
USERS_LIST = Holder("results", "list", grew=True, owns_native=True)


def finding_of(kind, scanned=(), holder=None, package=SOLVER, function="solve", through=()):
    """The user's line calls the package's `function`, or else calls C directly `through` these."""
    inside = [Frame(f"/site-packages/{package.name}/core.py", 1, function)] * (not through)
    stack = (*inside, Frame(*LINE))
    seen = Inspection(
        blocks={LINE: Blocks(native_bytes=MIB, **dict(scanned))},
        native_holders={LINE: NativeHolder(("Plan",), "libsolver.so: plans", package)},
        cycle=Cycle("Plan.parent", package),
    )
    site = Site(*LINE, bytes=MIB, stack=stack, native_stack=through)
    more = {"holder": holder, "inspection": seen, "beneath": CalledPackages((package,), (package,))}
    return decide(Evidence(kind, GROWTH, frozenset([LINE]), (site,), **more))


def advises_an_upgrade(finding):
    return "upgrade" in finding.fix.lower()


def test_memory_that_a_package_has_lost_calls_for_an_upgrade():
    finding = finding_of("native", LOST)
    assert (finding.package, finding.lost) == (SOLVER, True)
    assert finding.fix.startswith("Upgrade solver from 1.2.0;")


def test_native_memory_of_which_nothing_is_known_is_nobodys_fault():
    finding = finding_of("native")
    assert (finding.package, finding.lost, advises_an_upgrade(finding)) == (None, None, False)
    assert "cannot be told" in finding.cause


def test_a_handle_that_the_user_took_from_c_and_dropped_is_the_users_to_free():
    finding = finding_of("native", LOST, through=("libsolver.so: new", "libffi.so.8: ffi_call"))
    assert (finding.package, finding.lost, advises_an_upgrade(finding)) == (None, True, False)


@pytest.mark.parametrize(
    ("kind", "scanned", "holder"),
    [
        ("native", KEPT, None),
        ("unowned", KEPT, None),
        ("native", (), ITS_OBJECT),
        ("retained", (), ITS_LIST),
        ("garbage", (), None),
        ("processes", (), None),
    ],
)
def test_what_a_package_keeps_names_it_but_calls_for_no_upgrade(kind, scanned, holder):
    finding = finding_of(kind, scanned, holder)
    assert (finding.package, advises_an_upgrade(finding)) == (SOLVER, False)
    assert not finding.lost


@pytest.mark.parametrize(
    ("kind", "scanned", "holder"),
    [("native", KEPT, None), ("native", (), ITS_OBJECT), ("retained", (), ITS_LIST)],
)
def test_what_a_package_was_asked_to_keep_is_not_its_fault(kind, scanned, holder):
    finding = finding_of(kind, scanned, holder, function="add_items")
    assert (finding.package, advises_an_upgrade(finding)) == (None, False)


@pytest.mark.parametrize("scanned", [(), LOST, KEPT], ids=["unscanned", "lost", "kept"])
def test_what_the_users_list_keeps_is_no_packages_fault(scanned):
    finding = finding_of("retained", scanned, USERS_LIST)
    assert (finding.holder, finding.package, advises_an_upgrade(finding)) == (
        "results",
        None,
        False,
    )


@pytest.mark.parametrize(
    ("version", "holder", "is_known"),
    [("1.16.1", None, True), ("1.16.2", None, False), ("1.16.1", USERS_LIST, False)],
)
def test_a_known_leak_calls_for_an_upgrade_with_no_scan(version, holder, is_known):
    scipy, kind = Package("scipy", version), "retained" if holder else "native"
    finding = finding_of(kind, (), holder, scipy, function="schur_sqrtm")
    assert finding.fix.startswith("Upgrade scipy to 1.16.2 or later") == is_known
    assert (advises_an_upgrade(finding), finding.package == scipy) == (is_known, is_known)


@pytest.mark.parametrize(
    ("file", "line", "start"),
    [
        ("train.py", 7, "Remove"),
        ("train.py", 9, "At train.py:9, remove"),
        ("agent.py", 7, "At agent.py:7, remove"),
    ],
)
def test_a_fix_begins_with_the_line_to_edit_if_that_is_another(file, line, start):
    holder = replace(USERS_LIST, stored_at=(Site(f"/app/{file}", line, "f", action="stores"),))
    assert finding_of("retained", holder=holder).fix.startswith(start)
