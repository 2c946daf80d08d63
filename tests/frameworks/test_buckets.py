"""`log_dir` as a bucket, on a real S3 server, with outages and containers that are killed whole."""

import json
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from benchmarks.catalog import RUN
from benchmarks.made_up import process_report
from leakwatch import LeakWatch
from leakwatch.cli import main
from leakwatch.run.bucket import mirror
from leakwatch.run.bucket.mirror import Mirror
from leakwatch.support import clock
from leakwatch.support.buckets import Bucket
from leakwatch.transports.staging import Destination
from tests.buckets import bucket, minio  # noqa: F401
from tests.core.test_launching import needs_namespaces
from tests.core.test_liveness import CONTAINER, TRAINS, executing
from tests.programs import PATIENCE, ROOT, run, start, write

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("buckets")
# It steps until there is a file named "enough", and leaks if it is given an argument.
STEPS = """
    import os, sys, time, leakwatch, psutil
    kept = []
    with leakwatch.LeakWatch() as watch:
        while not os.path.exists("enough"):
            kept.append(os.urandom(2**15 * len(sys.argv[1:])))
            watch.step(), time.sleep(0.02)
            if len(kept) % 50 == 0:
                print("step", len(kept), flush=True)
    print("children:", psutil.Process().children(), "fsspec:", "fsspec" in sys.modules)
"""


def leakwatch(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def until(look):
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return found


def until_report(url, condition=bool):
    def look():
        printed = leakwatch("report", url, "--json").stdout
        return printed and condition(report := json.loads(printed)) and report

    return until(look)


def made_up(pid, started, seconds=100, rank=None, host="a"):
    report = process_report(pid, "main")
    process = replace(report.processes[0], rank=rank, identity=f"{host}.{pid}.1")
    times = {"started": started, "updated": started + seconds}
    return replace(report, processes=(process,), state="finished", **times)


@pytest.mark.fast_clock
@pytest.mark.parametrize("leaks", [True, False])
def test_a_run_is_in_the_bucket_while_it_lasts_and_whole_once_it_has_ended(bucket, leaks):
    launcher = RUN if leaks else ()
    with start(
        STEPS, *["leak"] * leaks, launcher=launcher, LEAKWATCH_LOG_DIR=bucket.url
    ) as program:
        verdict = "leak" if leaks else "stable"
        assert until_report(bucket.url, lambda it: it["verdict"] == verdict)["state"] == "running"
        Path("enough").touch()
        program.finish()
        report = until_report(bucket.url, lambda it: it["state"] == "finished")
        until(lambda: not any(".flight" in name for name in bucket.names()))
        top = json.loads(bucket.files.cat(f"{bucket.url}/report.json"))
    assert report == top and [it["holder"] for it in report["findings"]] == ["kept"] * leaks
    assert [it["role"] for it in report["processes"]] == ["main"]
    assert f"TensorBoard events in {bucket.url}\n" in program.output
    assert "children: [] fsspec: False" in program.output
    files = sorted(name.partition("/")[2][:13] for name in bucket.names())
    assert files == ["", "events.out.tf", "history.jsonl", "report.json"]
    assert leakwatch("report", bucket.url, "--html").stderr == "leakwatch: wrote report.html\n"
    assert "<svg" in Path("report.html").read_text()
    assert "in main" in leakwatch("top", f"s3://{bucket.name}/").stdout


@needs_namespaces
@pytest.mark.fast_clock(speed=10)
def test_a_pod_that_is_killed_whole_is_explained_from_the_bucket_and_by_the_next_pod(bucket):
    command = [*CONTAINER, sys.executable, write(TRAINS, "train.py"), 150]
    settings = {"LEAKWATCH_LOG_DIR": bucket.url, "LEAKWATCH_MEMORY_LIMIT": "170MiB"}
    with start(executing(*command), **settings) as program:
        until_report(bucket.url, lambda it: (it["step"] or 0) > 200)
        (first,) = psutil.Process(program.process.pid).children()
        first.kill()  # the kernel then kills the uploader too, and the pod's disk goes with the block
    Path("train.py").write_text("another program\n" * 10)
    report = until_report(bucket.url, lambda it: it["state"] == "killed")
    site = report["out_of_memory"]["uses"][0]["sites"][0]
    assert (site["line"], site["source"]) == (7, "kept.append(os.urandom(2**20))")
    assert [it["role"] for it in report["processes"] if it["alive"]] == ["main"]
    assert "nothing more of it has reached the bucket" in report["notes"][-1]

    bucket.files.get(bucket.url, "downloaded", recursive=True)
    assert until_report("downloaded")["out_of_memory"] == report["out_of_memory"]

    (dead,) = {name.partition("/")[0] for name in bucket.names()} - {"report.json"}
    with start(STEPS, folder="next", **settings) as program:
        program.wait_for_output(f"the earlier run, in {bucket.url}/{dead}, was killed")
        assert "out of memory" in program.output
        assert until_report(bucket.url)["started"] > report["started"]
    assert until_report(f"{bucket.url}/{dead}")["out_of_memory"] == report["out_of_memory"]


@pytest.mark.fast_clock
@pytest.mark.parametrize("outage", ["down", "hung"])
def test_training_goes_on_through_an_outage_and_a_death_within_it_is_uploaded(bucket, outage):
    settings = {"LEAKWATCH_LOG_DIR": bucket.url, "LEAKWATCH_MEMORY_LIMIT": "170MiB"}
    source = TRAINS.replace("watch.step()", "print(len(kept), flush=True), watch.step()")
    with start(source, 150, **settings) as program:
        bucket.proxy.state = outage
        until(lambda: bucket.proxy.turned_away and program.output.count("150\n") > 100)
        if outage == "down":
            program.wait_for_output(f"cannot write to {bucket.url}")
        program.process.kill()
        assert bucket.names() == []
        bucket.proxy.state = "up"
        until(lambda: "report.json" in bucket.names())
        until(lambda: json.loads(bucket.files.cat(f"{bucket.url}/report.json"))["out_of_memory"])
    assert program.output.count("cannot write") <= 1


def test_a_bucket_that_refuses_is_named_with_the_reason_and_the_files_are_kept(bucket):
    source = """
        import glob, os, time, leakwatch
        from leakwatch.run import uploader_client as client
        client.EXIT_SECONDS = 0.1
        with leakwatch.LeakWatch():
            while not glob.glob(f"{os.environ['TMPDIR']}/leakwatch-upload-*/messages/*"):
                time.sleep(0.05)
    """
    with start(source, LEAKWATCH_LOG_DIR=bucket.url, AWS_SECRET_ACCESS_KEY="wrong") as program:
        output = program.finish().output
        assert f"cannot write to {bucket.url} (PermissionError: " in output
        assert f"the last files have not reached {bucket.url}: they are in" in output
        kept = output.partition("the files are in ")[2].splitlines()[0]
        assert until_report(kept)["state"] == "finished"


def test_a_program_that_clears_its_temporary_folder_is_told_what_that_has_cost():
    source = """
        import os, leakwatch
        with leakwatch.LeakWatch(log_dir=f"local://{os.getcwd()}/far"):
            os.system("mv $TMPDIR/leakwatch-upload-* cleared")
    """
    assert "have not reached local://" in run(source).output


@needs_namespaces
@pytest.mark.fast_clock
def test_hosts_with_no_disk_in_common_are_one_job_and_a_hosts_ranks_share_an_uploader(bucket):
    script = write(STEPS, "train.py")
    job = {"WORLD_SIZE": "3", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}

    def host(name, *ranks):
        lines = (f"RANK={it} {sys.executable} {script} {'leak' * (it == 2)} &" for it in ranks)
        shell = " ".join([f"hostname {name};", *lines, "wait"])
        source = write(executing("unshare", "--uts", "sh", "-c", shell), f"{name}.py")
        return start(source, folder=name, LEAKWATCH_LOG_DIR=bucket.url, **job)

    with host("first", 0, 1) as first, host("second", 2) as second:
        until_report(bucket.url, lambda it: it["verdict"] == "leak" and it["processes"][2:])
        Path("enough").touch()
        first.finish(), second.finish()
        report = until_report(bucket.url, lambda it: it["state"] == "finished")
    assert [(it["rank"], it["node"]) for it in report["processes"]] == [
        (0, "first"), (1, "first"), (2, "second"),
    ]  # fmt: skip
    assert [it["process"] for it in report["findings"]] == ["rank 2 main"]
    assert len({name.partition("/")[0] for name in bucket.names()} - {"report.json"}) == 2


def test_a_search_with_a_url_for_each_trial_has_one_uploader_on_any_file_system():
    source = """
        import os, leakwatch, psutil
        for trial in range(3):
            with leakwatch.LeakWatch(log_dir=f"local://{os.getcwd()}/far/trial-{trial}") as watch:
                watch.step(trial + 1)
        commands = (it.info["cmdline"] or [] for it in psutil.process_iter(["cmdline"]))
        print("uploaders:", sum(os.environ["TMPDIR"] in "".join(it[3:4]) for it in commands))
    """
    with start(source) as program:
        assert "uploaders: 1" in program.finish().output
        assert until_report(f"local://{os.getcwd()}/far", lambda it: it["step"] == 3)


def test_an_earlier_attempts_hosts_are_no_part_of_the_latest(bucket):
    for number, (rank, started) in enumerate([(0, 0), (1, 1), (2, 2), (1, 500), (0, 501)]):
        report = made_up(100 + number, 1e9 + started, rank=rank, host=f"h{number}")
        name = f"{bucket.url}/run-20260101-00000{number}-abcdef/report.json"
        bucket.files.pipe(name, report.to_json().encode())
    assert [it["pid"] for it in until_report(bucket.url)["processes"]] == [104, 103]
    earlier = f"{bucket.url}/run-20260101-000001-abcdef/"
    assert [it["pid"] for it in until_report(earlier)["processes"]] == [100, 101, 102]
    compared = leakwatch("compare", earlier, bucket.url)
    assert compared.exit_code == 2 and "3 ranks" in compared.stderr


@pytest.mark.parametrize("released", ["format-1", "killed-format-1"])
def test_a_folder_that_was_copied_to_a_bucket_reads_as_it_does_on_disk(bucket, released):
    folder = ROOT / "tests/core/released" / released
    bucket.files.put(str(folder), f"{bucket.url}/a [b]/c*", recursive=True)
    here, there = until_report(folder), until_report(bucket.url)
    assert {**there, "notes": []} == {**here, "notes": []}


def test_what_cannot_be_read_is_named(bucket):
    assert "Protocol not known: s4" in leakwatch("report", "s4://bucket").stderr
    assert "there is no run in s3://" in leakwatch("report", bucket.url).stderr
    bucket.files.pipe(f"{bucket.url}/report.json", b'{"accuracy": 0.9}')
    assert "holds no report.json of leakwatch's" in leakwatch("report", bucket.url).stderr
    bucket.files.pipe({f"{bucket.url}/{number}/image": b"" for number in range(201)})
    assert "too many folders" in leakwatch("report", bucket.url).stderr
    bucket.proxy.state = "down"
    result = leakwatch("report", bucket.url)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert f"cannot read {bucket.url}: " in result.stderr


class Staged:
    """A made-up run's folder, with its mirror."""

    def __init__(self, url):
        self.folder = Path("staged").absolute()
        (self.folder / ".leakwatch.flight").mkdir(parents=True)
        self.mirror = Mirror(self.folder, Destination(Bucket(url), "run-20260101-000000-abcdef"))
        self.written, real = [], self.mirror.files.write
        self.mirror.files.write = lambda name, data: (self.written.append(name), real(name, data))

    def after(self, rss_bytes, history_bytes=0):
        """The names that are uploaded once the files have changed."""
        self.written.clear()
        for name, text in {
            "report.json": made_up(1, 1e9).to_json(),
            "history.jsonl": "x" * history_bytes,
            ".leakwatch.flight/1.record": json.dumps({"rss": rss_bytes, "frames": {}}),
        }.items():
            write(text, self.folder / "draft").replace(self.folder / name)
        self.mirror.update(is_wanted=False)
        return sorted(name.removeprefix("run-20260101-000000-abcdef")[:12] for name in self.written)


def test_only_a_new_height_is_uploaded_at_once_and_a_long_history_waits(monkeypatch):
    now = clock.monotonic()
    monkeypatch.setattr(mirror, "monotonic", lambda: now)
    staged, small = Staged(f"local://{os.getcwd()}/far"), ["/.leakwatch.", "/report.json"]
    assert len(staged.after(1000)) == 4
    assert [staged.after(size) for size in (500, 1000, 1100, 1105)] == [[], [], small, []]
    now += 10
    assert [staged.after(size) for size in (500, 1100)] == [small, []]
    now += 60
    assert staged.after(500, history_bytes=2 * 10**6) == [*small, "report.json"]
    now += 40
    assert "/history.jso" in staged.after(500, history_bytes=2 * 10**6)


@pytest.mark.parametrize("has_ended", [False, True])
def test_flight_files_leave_the_bucket_only_with_their_runs_end(has_ended):
    staged = Staged(f"local://{os.getcwd()}/far")
    staged.after(1000)
    shutil.rmtree(staged.folder / ".leakwatch.flight" if has_ended else staged.folder)
    staged.mirror.update(is_wanted=True)
    kept = sorted(path.name for path in Path("far").glob("run-*/**/*.*") if path.is_file())
    assert kept == ["1.record", "history.jsonl", "report.json"][has_ended:]


@pytest.mark.parametrize("theirs", ["report.json", "history.jsonl"])
def test_files_at_the_top_that_are_not_our_copy_are_left_alone(bucket, theirs):
    bucket.files.pipe(f"{bucket.url}/{theirs}", b'{"accuracy": 0.9}')
    assert "report.json" not in Staged(bucket.url).after(1000)
    assert until_report(bucket.url)["processes"][0]["pid"] == 1


def test_a_missing_library_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ModuleNotFoundError, match=r"'s3fs'.*pip install '.\[s3\]'"):
        LeakWatch(log_dir="s3://bucket/logs")
    for words in (["check-env", "--log-dir", "s3://bucket", "env"], ["report", "s3://bucket"]):
        result = leakwatch(*words)
        assert (result.exit_code, "pip install '.[s3]'" in result.stderr) == (2, True)
