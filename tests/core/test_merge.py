import json
from dataclasses import replace

import pytest

from benchmarks.made_up import MIB, leak, process_report
from leakwatch.analysis.leaks.copy_on_write import CopyOnWriteTracker
from leakwatch.analysis.merge import merge
from leakwatch.analysis.roster import Departed, relabel
from leakwatch.model.readings import Moment
from leakwatch.report import Peak, Report, Use

MAIN = process_report(1, "main")


def test_a_new_name_reaches_what_made_the_peak():
    part = replace(MAIN, peaks=(Peak(pid=1, uses=(Use(MIB, processes=("main",)),)),))
    assert relabel(part, rank=1).peaks[0].uses[0].processes == ("rank 1 main",)


def test_leaks_come_first_and_the_fastest_first():
    findings = [leak(per_second=1), leak(verdict="bounded", per_second=9), leak(per_second=2)]
    report = merge([MAIN, *(process_report(2 + n, findings=[f]) for n, f in enumerate(findings))])
    assert [finding.pid for finding in report.findings] == [4, 2, 3]
    assert [each.verdict for each in report.processes] == ["stable", "leak", "bounded", "leak"]
    assert report.verdict == "leak"


@pytest.mark.parametrize(("main", "helper"), [("stable", "undecided"), ("undecided", "stable")])
def test_a_helper_without_findings_does_not_change_the_verdict(main, helper):
    parts = [process_report(1, "main", verdict=main), process_report(2, verdict=helper)]
    assert merge(parts).verdict == main


@pytest.mark.parametrize(
    ("worker", "verdict"),
    [
        ({"rising": True}, "undecided"),
        ({}, "bounded"),
        ({"rising": True, "alive": False}, "bounded"),
    ],
)
def test_a_live_worker_that_still_rises_holds_back_the_all_clear(worker, verdict):
    main = process_report(1, "main", findings=[leak(verdict="bounded")])
    assert merge([main, process_report(2, verdict="undecided", **worker)]).verdict == verdict


@pytest.mark.parametrize(
    ("pattern", "is_ignored"),
    [
        *((p, True) for p in ["maze.py", "maze.py:31", "*/maze.py:*", "maze.py:step", "Maze.*"]),
        *((p, True) for p in ["Maze.debug['trace']", 'debug["trace"]', "*debug*", "debug"]),
        *((p, False) for p in ["maze.py:3", "aze.py", "Maze.debugger", "['t']"]),
    ],
)
def test_ignored_growth_raises_no_alarm_but_stays_in_the_forecast(pattern, is_ignored):
    findings = [leak(holder="Maze.debug['trace']")]
    report = merge([process_report(1, "main", verdict="leak", findings=findings)], [pattern])
    assert (report.verdict, len(report.ignored)) == (("stable", 1) if is_ignored else ("leak", 0))
    assert report.forecast.seconds == pytest.approx(4096)


def test_a_report_survives_json_and_keys_from_a_later_release():
    report = merge([MAIN, process_report(2, index=3, node="a", findings=[leak()])])
    data = json.loads(report.to_json())
    data["findings"][0]["added_later"] = {"x": 1}
    assert Report.from_dict(data) == report


def test_workers_that_come_and_go_take_bounded_space_and_keep_their_findings():
    departed = Departed()
    departed.add(process_report(2, "loader worker", 0, findings=[leak()]))
    for pid in range(3, 1000):
        departed.add(process_report(pid, "loader worker", pid % 2))
    report = merge([MAIN, *departed.snapshots])
    assert [each.pid for each in report.processes] == [1, 2, 998, 999]
    assert [(each.pid, each.active) for each in report.findings] == [(2, False)]


@pytest.mark.parametrize(
    ("faulted", "ours", "size"), [(900, 0, 200), (20, 0, None), (900, 180, 200), (200, 180, None)]
)
def test_only_pages_that_the_worker_copied_itself_count(faulted, ours, size):
    copying = CopyOnWriteTracker(500 * MIB)
    copying.add(Moment(0), 500 * MIB, 0, 0)
    copying.add(Moment(10), 300 * MIB, faulted * MIB, ours * MIB)
    assert (copying.finding and copying.finding.size / MIB) == size
