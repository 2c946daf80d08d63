"""Containers that grow together are one finding."""

import pytest

from benchmarks.made_up import MIB, leak, process_report
from leakwatch.analysis.merge import merge
from leakwatch.outputs.text import diagnosis
from leakwatch.report import HolderDetail, Site


def container(*path, line, **changes):
    site = Site("/app/train.py", line, "collect", bytes=MIB)
    detail = HolderDetail("list", path=tuple((step, "object") for step in path))
    return leak(holder="".join(path[1:]), holder_detail=detail, sites=(site,), **changes)


def report_of(*findings):
    return merge([process_report(1, "main", findings=findings)])


STATES = container("__main__", "buffer", ".states", line=7, id=2, per_second=3 * MIB, explains=0.7)
ACTIONS = container("__main__", "buffer", ".actions", line=8, id=1, per_second=MIB, explains=0.25)


def test_the_lists_of_one_object_are_one_finding_with_their_whole_rate():
    report = report_of({**ACTIONS, "confidence": "confirmed"}, STATES)
    (whole,) = report.findings
    assert (whole.holder, whole.other_holders) == ("buffer.states", ("buffer.actions",))
    assert (whole.per_second, whole.per_step, whole.size) == (4 * MIB, 9600, 100 * MIB)
    assert (whole.id, whole.confidence, whole.explains) == (1, "confirmed", pytest.approx(0.95))
    assert [site.line for site in whole.sites] == [7, 8]
    assert "\n  and by   buffer.actions\n" in diagnosis(report)


@pytest.mark.parametrize(("line", "site_mebibytes"), [(7, [[2]]), (8, [[1], [1]])])
def test_a_modules_lists_are_one_finding_only_if_one_line_fills_them(line, site_mebibytes):
    report = report_of(
        container("__main__", "states", line=7, id=1),
        container("__main__", "actions", line=line, id=2),
    )
    assert [[site.bytes / MIB for site in it.sites] for it in report.findings] == site_mebibytes


@pytest.mark.parametrize(
    "other",
    [
        container("__main__", "logger", ".actions", line=8),
        {**ACTIONS, "active": False},
        {**ACTIONS, "verdict": "bounded"},
        {**ACTIONS, "kind": "descriptors"},
        {**ACTIONS, "kind": "gpu", "device": "cuda:0"},
    ],
    ids=["another owner", "stopped", "bounded", "no bytes", "on a device"],
)
def test_what_does_not_grow_along_stays_a_finding_of_its_own(other):
    found = report_of(STATES, other).findings
    assert {each.holder: each.other_holders for each in found} == {
        STATES["holder"]: (),
        other["holder"]: (),
    }


def test_the_lists_of_two_processes_stay_apart():
    parts = [process_report(1, "main", findings=[STATES]), process_report(2, findings=[ACTIONS])]
    assert [each.pid for each in merge(parts).findings] == [1, 2]


def test_the_part_with_a_holder_leads_a_faster_one_without():
    unheld = {**STATES, "holder": None, "holder_detail": None, "kind": "native", "id": 3}
    (whole,) = report_of({**unheld, "per_second": 9 * MIB}, STATES).findings
    assert (whole.holder, whole.kind, whole.per_second) == ("buffer.states", "retained", 12 * MIB)


def test_a_report_that_is_merged_again_counts_no_part_twice():
    once = report_of(STATES, ACTIONS)
    assert merge([once]).findings == once.findings
