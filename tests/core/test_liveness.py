"""Whether a process lives, and what is said of a run that was killed or has fallen silent."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from benchmarks.catalog import RUN
from benchmarks.made_up import process_report
from leakwatch import LeakWatch
from leakwatch.cli import main
from leakwatch.outputs.report_file import write_report
from leakwatch.probes import liveness
from leakwatch.run import folder
from leakwatch.support.clock import timestamp
from leakwatch.transports import spool
from tests.core.test_launching import needs_namespaces
from tests.programs import run, start, write

CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
# It takes as many MiB as its argument says, a little at each step, and then stays level.
TRAINS = """
    import os, sys, time, leakwatch
    kept = []
    with leakwatch.LeakWatch() as watch:
        while True:
            if len(kept) < int(sys.argv[1]):
                kept.append(os.urandom(2**20))
            watch.step(), time.sleep(0.02)
"""
# The watch's thread gets stuck once the run has been called stable.
GETS_STUCK = """
    import os, threading, time, leakwatch
    from leakwatch.run.session import watch_thread
    with leakwatch.LeakWatch() as watch:
        while watch.report.verdict != "stable":
            watch.step(), time.sleep(0.02)
        watch_thread.submit(threading.Event().wait)
        while not os.path.exists("enough"):
            time.sleep(0.05)
    print("in the end", watch.report.verdict)
"""


def report_of(logs):
    return json.loads(CliRunner().invoke(main, ["report", str(logs), "--json"]).stdout)


def executing(*words):
    return f"import os; os.execvp({str(words[0])!r}, {list(map(str, words))!r})"


def test_a_process_exists_until_it_ends_and_its_pid_is_not_enough():
    with subprocess.Popen(["sleep", "600"]) as child:
        identity = liveness.identity_of(child.pid)
        place, pid, started = identity.split(".")
        same_pid, elsewhere = f"{place}.{pid}.{int(started) - 1}", f"0.{pid}.{started}"
        assert list(map(liveness.exists, (identity, same_pid, elsewhere))) == [True, False, None]
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert liveness.exists(identity) is False  # as a zombie
    assert liveness.exists(identity) is False


@pytest.mark.parametrize(
    ("is_there", "age", "state"),
    [
        (True, 5, "running"), (True, 61, "silent"),
        (None, 5, "running"), (None, 61, "killed"),
        (False, 5, "killed"),
    ],
)  # fmt: skip
def test_the_rule(is_there, age, state):
    assert liveness.state_of(is_there, timestamp() - age) == state


@needs_namespaces
@pytest.mark.parametrize("launcher", [(), RUN], ids=["callback", "leakwatch run"])
@pytest.mark.parametrize("teller", ["report", "the next run"])
def test_a_container_that_is_killed_whole_is_explained_at_once(launcher, teller, caplog):
    command = [*CONTAINER, sys.executable, *launcher, write(TRAINS, "train.py"), 150]
    with start(executing(*command), LEAKWATCH_MEMORY_LIMIT="170MiB") as program:
        program.until(lambda it: (it["step"] or 0) > 150 and any(program.folder.rglob("*.locked")))
        assert report_of("logs")["state"] == "running"
        (first,) = psutil.Process(program.process.pid).children()
        first.kill()  # the kernel then kills all others in its namespace
        program.process.wait()
    logs = program.folder
    if teller == "the next run":
        with LeakWatch(log_dir=logs):
            pass
        (logs,) = logs.glob("run-*")
        assert caplog.text.count("the earlier run") == caplog.text.count("out of memory") == 1
    report = report_of(logs)
    assert (report["state"], report["verdict"] != "stable") == ("killed", True)
    assert report["out_of_memory"]["uses"][0]["sites"][0]["line"] == 7


@pytest.mark.fast_clock
def test_a_stable_run_that_is_killed_gets_no_all_clear_and_the_next_says_so_once(caplog):
    with start(TRAINS, "0", folder="leakwatch_logs/earlier") as program:
        program.until(lambda report: report["verdict"] == "stable")
    assert [report_of(program.folder)[key] for key in ("state", "verdict")] == [
        "killed",
        "undecided",
    ]
    outputs = [
        run("import leakwatch\nwith leakwatch.LeakWatch(): pass", LEAKWATCH_LOG_DIR="").output
        for _ in range(2)
    ]
    assert [
        each.count(f"the earlier run, in {program.folder}, was killed") for each in outputs
    ] == [1, 0]


@pytest.mark.fast_clock(speed=10)
def test_a_run_on_another_host_is_left_its_folder_until_it_has_been_silent_for_a_minute():
    with start(TRAINS, "0") as far:
        far.until(bool)
    lock = far.folder / ".leakwatch.lock"
    lock.write_text("20260101-000000-7\n0.7.1\n")
    for note in far.folder.rglob("*.locked"):
        note.unlink()
    with start(TRAINS, "0", folder="next", LEAKWATCH_LOG_DIR=str(far.folder)) as later:
        while not any(far.folder.glob("run-*/report.json")):
            lock.touch()
            assert later.process.poll() is None
        assert far.report["state"] == "running"
        later.wait_for_output("the earlier run")
    assert far.report["state"] == "killed"


@pytest.mark.fast_clock(speed=10)
@pytest.mark.parametrize("launcher", [(), RUN], ids=["callback", "leakwatch run"])
def test_a_watch_that_falls_silent_is_reported(launcher):
    with start(GETS_STUCK, launcher=launcher) as program:
        program.until(lambda _: report_of("logs")["state"] == "silent")
        assert report_of("logs")["verdict"] == "undecided"
        if launcher:
            program.wait_for_output("has not reported for over a minute")
        Path("enough").touch()
        program.finish()
    assert "has not reported for over a minute" in program.output
    assert "in the end undecided" in program.output
    assert "leakwatch: stable" not in program.output


@pytest.mark.fast_clock(speed=10)
def test_a_silent_worker_takes_the_all_clear_away_until_it_is_heard_again():
    source = """
        import multiprocessing, threading, time, leakwatch
        def work():
            threading.Thread(target=time.sleep, args=[600]).start()  # so that it is entered
            while True:
                [bytes(100) for _ in range(1000)], time.sleep(0.02)
        with leakwatch.LeakWatch() as watch:
            multiprocessing.get_context("fork").Process(target=work).start()
            while True:
                watch.step(), time.sleep(0.02)
    """

    def is_well(report):
        watched = [each["watched"] for each in report["processes"]]
        return (report["verdict"], watched) == ("stable", ["inside", "inside"])

    with start(source) as program:
        worker = program.until(is_well)["processes"][1]["pid"]
        os.kill(worker, signal.SIGSTOP)
        assert program.until(lambda it: it["processes"][1]["silent"])["verdict"] == "undecided"
        program.wait_for_output(f"(pid {worker}) has not reported")
        os.kill(worker, signal.SIGCONT)
        program.until(is_well)


@pytest.mark.fast_clock(speed=10)
def test_a_worker_that_is_idle_in_a_later_call_is_not_called_silent():
    program = run("""
        import multiprocessing, os, leakwatch, tests.fast_time as time
        def grow(kept=[]):
            kept.append(os.urandom(200_000))
        pool, watch = multiprocessing.get_context("fork").Pool(1), leakwatch.LeakWatch()
        with watch:
            while [each.watched for each in watch.report.processes] != ["inside", "inside"]:
                pool.apply(grow), time.sleep(0.1)
        time.sleep(5)
        with watch:
            until = watch.report.updated + 75
            while watch.report.updated < until:
                time.sleep(1)
        pool.terminate()
    """)
    assert "has not reported" not in program.output


@pytest.mark.parametrize("is_first_over", [False, True])
def test_two_runs_with_one_name_do_not_write_the_same_files(is_first_over, monkeypatch):
    """Containers that start in the same second have the same pids too."""
    monkeypatch.setattr(folder, "_run_name", lambda: "20260101-000000-7")
    first, second = folder.Folder(Path("logs")), folder.Folder(Path("logs"))
    write_report(first.claim(), process_report(7, "main"))
    if is_first_over:
        first.release()
    assert not (second.claim() / "report.json").exists()
    assert len(list(Path("logs").rglob("report.json"))) == 1


@needs_namespaces
def test_containers_with_equal_pids_and_one_temporary_folder_keep_their_spools(tmp_path):
    Path("tmp").mkdir()
    in_container = [*CONTAINER, sys.executable, *RUN]
    first = executing(*in_container, write(TRAINS, "train.py"), 0)
    with start(first, TMPDIR=str(tmp_path / "tmp")) as program:
        pid = program.until(bool)["processes"][0]["pid"]
        (its_spool,) = Path("tmp").glob("leakwatch-spool-*")
        second = write("import os; print('pid', os.getpid())", "second.py")
        command = executing("sh", "-c", f"exec {shlex.join(map(str, [*in_container, second]))}")
        assert f"pid {pid}" in run(command, folder="second", TMPDIR=str(tmp_path / "tmp")).output
        assert list(Path("tmp").glob("leakwatch-spool-*")) == [its_spool]
        assert liveness.exists(spool.owner_of(its_spool)) is None
