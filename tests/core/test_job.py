"""One report for a job's ranks and programs, on made-up reports."""

import json
import logging
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.made_up import MIB, leak, process_report
from benchmarks.ranks import GIB, one_round, rank_report
from leakwatch.analysis.job import in_job_order
from leakwatch.analysis.merge import merge
from leakwatch.outputs import text
from leakwatch.outputs.history import read_history
from leakwatch.outputs.report_file import read_report
from leakwatch.probes import ranks
from leakwatch.probes.ranks import Rank
from leakwatch.process.progress import Progress
from leakwatch.report import Limit, Node
from leakwatch.run import job
from leakwatch.run.publisher import Publisher
from leakwatch.support import background
from leakwatch.support.boundary import Boundary


def merge_job(parts, rest=None):
    return merge(in_job_order(parts, rest))


def leaking(rank, mib_per_second=1, **more):
    return rank_report(rank, findings=[leak(per_second=mib_per_second * MIB)], **more)


@pytest.fixture
def publishers(monkeypatch, caplog):
    monkeypatch.setattr(background, "start_thread", lambda function: False)  # so jobs run here
    monkeypatch.setattr(job, "MERGE_BURST_SECONDS", 1000)
    caplog.set_level(logging.INFO, "leakwatch")
    return lambda count: [
        Publisher(Path("logs").absolute(), Rank(n, count), Boundary()) for n in range(count)
    ]


def test_hosts_with_equal_pids_are_kept_apart():
    parts = [rank_report(n, host=f"host-{n}", pid=7) for n in range(4)]
    parts[2] = leaking(2, host="host-2", pid=7)
    whole = merge_job(parts)
    assert [(each.node, each.verdict) for each in whole.processes] == [
        ("host-0", "stable"), ("host-1", "stable"), ("host-2", "leak"), ("host-3", "stable"),
    ]  # fmt: skip
    assert [(each.process, each.node) for each in whole.findings] == [("rank 2 main", "host-2")]


def test_containers_with_one_name_and_equal_pids_are_kept_apart():
    whole = merge_job([rank_report(0, host="a", pid=1), leaking(1, host="a", pid=1)])
    assert len({each.node for each in whole.processes}) == 2


@pytest.mark.parametrize(("hosts", "ranks_on_each"), [(4, 1), (1, 4), (2, 2)])
def test_only_the_ranks_of_one_host_count_against_its_limit(hosts, ranks_on_each):
    parts = [leaking(n, host=f"host-{n % hosts}") for n in range(4)]
    assert merge_job(parts).forecast.seconds == pytest.approx(60 * GIB / MIB / ranks_on_each)


def test_a_limit_that_each_rank_has_to_itself_is_not_shared():
    node = Node(None, Limit("memory_limit", 2 * GIB, GIB), host="a")
    parts = [replace(it, nodes=(node,)) for it in map(leaking, range(4))]
    parts = [replace(it, forecast=merge([replace(it, started=None)]).forecast) for it in parts]
    assert merge_job(parts).forecast.seconds == pytest.approx(GIB / MIB)


def test_a_job_is_stable_only_once_every_rank_is():
    assert merge_job([rank_report(0), rank_report(1, verdict="undecided")]).verdict == "undecided"
    launcher = process_report(5, "other", verdict="undecided")
    assert merge_job([rank_report(0), rank_report(1)], launcher).verdict == "stable"


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=9), st.randoms())
def test_merging_again_with_the_last_report_changes_nothing(ranks, random):
    parts = [
        (leaking if leaks else rank_report)(n, host=f"host-{host}", pid=10 * (n + 1), workers=1)
        for n, (host, leaks) in enumerate(ranks)
    ]
    whole = merge_job(parts)
    again = merge_job(random.sample(parts, random.randint(1, len(parts))), whole)
    assert (set(again.processes), set(again.findings)) == (
        set(whole.processes),
        set(whole.findings),
    )


def test_a_rank_that_its_parent_has_seen_too_is_listed_once():
    first = rank_report(0, pid=100, workers=2)  # its second worker is really the next rank
    whole = merge_job([first, leaking(1, pid=102)])
    assert [each.name for each in whole.processes] == [
        "rank 0 main", "rank 0 loader worker 0", "rank 1 main",
    ]  # fmt: skip


def test_a_program_that_the_launcher_has_heard_from_too_keeps_its_own_name():
    launcher = replace(merge([process_report(7, "other")]), started=1.0)
    program = replace(merge([process_report(7, "main")]), started=2.0)
    assert [each.name for each in merge_job([program], launcher).processes] == ["main"]


def test_two_jobs_that_are_given_one_folder_at_once_are_not_merged(publishers, monkeypatch):
    first, second = publishers(2), publishers(2)
    for port, publisher, report in 2 * [
        ("1", first[0], rank_report(0)),
        ("2", second[1], leaking(1, pid=901)),
        ("2", second[0], rank_report(0, pid=900)),
        ("1", first[1], rank_report(1)),
    ] + [("1", first[0], rank_report(0))]:
        monkeypatch.setenv("MASTER_PORT", port)
        publisher.publish(report, Progress())
    jobs = [read_report(Path(folder)) for folder in ("logs", "logs/job-2")]
    assert [(it.verdict, len(it.processes)) for it in jobs] == [("stable", 2), ("leak", 2)]


def test_the_message_says_which_ranks_have_it_and_which_stands_out():
    parts = [rank_report(n) if n == 3 else leaking(n, 20 if n == 9 else 1) for n in range(12)]
    lines = text.diagnosis(merge_job(parts)).splitlines()
    assert sum(line.startswith("leakwatch:") for line in lines) == 1
    assert "  found in ranks 0-2, 4-11, on 2 hosts" in lines
    assert "  not in   rank 3 (stable)" in lines
    assert any(line.startswith("  fastest  rank 9 main: 1.2 GiB/min") for line in lines)
    assert "fastest" not in text.diagnosis(merge_job([leaking(0, 1), leaking(1, 2)]))


@given(order=st.permutations(range(3)))
def test_in_whatever_order_ranks_end_the_job_speaks_once_and_is_finished(order, tmp_path_factory):
    said = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background, "start_thread", lambda function: False)
        patch.setattr("leakwatch.run.publisher.say", lambda level, text: said.append(text))
        folder = tmp_path_factory.mktemp("job")
        publishers = [Publisher(folder, Rank(n, 3), Boundary()) for n in range(3)]
        for rank in range(3):
            publishers[rank].publish(leaking(rank), Progress())
        for at, rank in enumerate(order):
            publishers[rank].publish(leaking(rank, state="finished"), Progress())
            for other in order[at + 1 :]:
                publishers[other].publish(leaking(other), Progress())
    whole = read_report(folder)
    assert (whole.state, len(whole.findings)) == ("finished", 3)
    assert ["watching" in said[0], "held by" in said[1], "3 processes" in said[2]] == [True] * 3
    assert len(said) == 3
    assert not list(folder.glob("run-*"))
    assert len(list(read_history(folder))[-1].processes) == 3


def test_an_earlier_job_in_the_folder_is_kept_and_not_merged(publishers):
    for rank, publisher in enumerate(publishers(2)):
        publisher.publish(leaking(rank, state="finished"), Progress())
    for path in Path("logs").rglob("report.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"updated": 5.0}))
    publishers(2)[0].publish(rank_report(0), Progress())
    assert [each.name for each in read_report(Path("logs")).processes] == ["rank 0 main"]
    assert [len(read_report(each).findings) for each in Path("logs").glob("run-*")] == [2]


def test_a_finding_outlasts_a_later_program_in_the_same_rank(publishers):
    lead, other = publishers(2)
    lead.publish(rank_report(0), Progress())
    other.publish(leaking(1, state="finished"), Progress())
    lead.publish(rank_report(0), Progress())
    publishers(2)[1].publish(rank_report(1, pid=900, started=2.0), Progress())
    lead.publish(rank_report(0), Progress())
    assert [(it.process, it.active) for it in read_report(Path("logs")).findings] == [
        ("rank 1 main", False)
    ]


@pytest.mark.parametrize(
    "content", ["", "[1", "{}", '{"format": 1, "processes": 3}', '{"format": 9}']
)
def test_a_damaged_report_of_one_rank_loses_only_that_rank(content, publishers):
    Path("logs/rank-1").mkdir(parents=True)
    Path("logs/rank-1/report.json").write_text(content)
    publishers(2)[0].publish(leaking(0), Progress())
    assert read_report(Path("logs")).verdict == "leak"


def test_a_launcher_on_a_second_host_is_merged_but_another_job_is_not(publishers):
    folder = Path("logs").absolute()
    first, second, stranger = (Publisher(folder, None, Boundary()) for _ in range(3))
    for _ in range(2):
        first.publish(rank_report(0, host="a"), Progress())
        second.publish(rank_report(1, host="b"), Progress())
        stranger.publish(leaking(0, host="c"), Progress())
    assert [(it.name, it.node) for it in read_report(folder).processes] == [
        ("rank 0 main", "a"), ("rank 1 main", "b"),
    ]  # fmt: skip


def test_a_rank_on_another_host_that_falls_silent_is_taken_for_killed(publishers):
    Path("logs/rank-1").mkdir(parents=True)
    (lead, _), now = publishers(2), time.time()
    Path("logs/rank-1/report.json").write_text(leaking(1, host="far", updated=now).to_json())
    lead.publish(rank_report(0), Progress())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: now + 600)
        lead.publish(rank_report(0, state="finished"), Progress())
    whole = read_report(Path("logs"))
    assert (whole.state, whole.verdict, whole.processes[1].alive) == ("killed", "leak", False)


def test_the_writes_grow_no_faster_than_the_ranks(publishers):
    (_, few, _), (_, many, _) = one_round(8), one_round(64)
    assert many < 1.2 * 8 * few


@pytest.mark.parametrize(
    ("variables", "number"),
    [
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 SLURM_PROCID=0 SLURM_NTASKS=2", 3),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=0 SLURM_NTASKS=2", 2),
        ("PMI_RANK=1 PMI_SIZE=2", 1),
        ("SLURM_PROCID=5 SLURM_NTASKS=8", 5),
        ("SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8 ENVIRONMENT=BATCH", 5),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH", None),  # the batch script itself
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1", None),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", 1),
        ("RANK=0 WORLD_SIZE=1", None),
        ("RANK=-1 WORLD_SIZE=2", None),
        ("RANK=first WORLD_SIZE=", None),
    ],
)
def test_the_rank_in_each_launchers_variables(variables, number, monkeypatch):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert getattr(ranks.current(), "number", None) == number


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ("SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_JOB_ID=41 SLURM_STEP_ID=2", "slurm-41.2"),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=../x@1", "mpi-..-x-1"),
        ("RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=9", "job-a-9"),
    ],
)
def test_ranks_on_several_hosts_agree_on_a_folder(variables, name, monkeypatch):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert ranks.current().launch == name
