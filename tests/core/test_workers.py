import os
import signal

import pytest

from benchmarks.catalog import CASES
from leakwatch.process import agent
from tests.programs import run, start


@pytest.mark.fast_clock
def test_a_killed_worker_keeps_its_finding_and_the_run_goes_on():
    with start(CASES["plain_workers fork"].script, "fork", "--seconds=600") as program:
        (finding,) = program.until_leak()["findings"]
        os.kill(finding["pid"], signal.SIGKILL)
        report = program.until(lambda report: not report["findings"][0]["active"])
        program.until(lambda later: later["step"] > report["step"])
    assert report["findings"][0]["sites"][0]["line"] == finding["sites"][0]["line"]
    (dead,) = [each for each in report["processes"] if not each["alive"]]
    assert dead["pid"] == finding["pid"]
    assert dead["vitals"]["private_bytes"] > 0


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_worker_has_a_thread_of_ours_only_from_its_growth_to_the_runs_end(method):
    source = """
        import multiprocessing, os, sys, time, leakwatch
        def threads(size=0, kept=[]):
            kept.append(os.urandom(size))
            return len(os.listdir("/proc/self/task"))
        def is_watched(how):
            return (pid, how) in [(each.pid, each.watched) for each in watch.report.processes]
        if __name__ == "__main__":
            pool = multiprocessing.get_context(sys.argv[1]).Pool(1)
            pid = pool.apply(os.getpid)  # before the watch, since starting up is growth too
            with leakwatch.LeakWatch() as watch:
                while not (is_watched("outside") or is_watched("inside")):
                    time.sleep(0.1)
                print("at first", pool.apply(threads))
                while not is_watched("inside"):
                    pool.apply(threads, [200_000]), time.sleep(0.1)
                print("once it has grown", pool.apply(threads))
            while pool.apply(threads) > 1:
                time.sleep(0.1)
            pool.terminate()
    """
    output = run(source, method).output
    assert "at first 1" in output
    assert "once it has grown 3" in output


def test_a_forked_child_that_leaves_the_block_does_not_end_its_parents_run():
    program = run("""
        import json, os, sys, warnings, leakwatch
        warnings.simplefilter("ignore")
        with leakwatch.LeakWatch():
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print("state", json.load(open(os.environ["LEAKWATCH_LOG_DIR"] + "/report.json"))["state"])
    """)
    assert "state running" in program.output
    assert program.output.count("leakwatch: undecided") == 1


@pytest.mark.fast_clock
def test_a_workers_finding_stays_and_its_watch_resumes_when_a_watch_is_used_again():
    program = run("""
        import multiprocessing, os, tests.fast_time as time, leakwatch
        def work(kept=[]):
            while True:
                kept.append(os.urandom(40_000)), time.sleep(0.02)
        watch = leakwatch.LeakWatch()
        with watch:
            multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
            while not watch.report.findings:
                time.sleep(0.1)
        (first,) = watch.report.findings
        with watch:
            while watch.report.findings[0].size < first.size + 2**23:
                time.sleep(0.1)
        print("same", watch.report.findings[0].key == first.key)
    """)
    assert "same True" in program.output


@pytest.mark.parametrize(
    ("source", "verdict"),
    [("file.read(40_000)", "stable"), ("bytes(file.name, 'ascii') * 4000", "leak")],
)
@pytest.mark.fast_clock
def test_from_outside_python_that_reads_what_it_keeps_is_taken_to_be_importing(source, verdict):
    child = f"""import tests.fast_time as time
kept, file = [], open("/dev/zero", "rb")
while True: kept.append({source}), time.sleep(0.02)"""
    program = f"""
        import subprocess, sys, leakwatch
        with leakwatch.LeakWatch():
            subprocess.run([sys.executable, "-c", {child!r}])
    """
    with start(program) as watched:
        report = watched.until(
            lambda report: (
                report["verdict"] == "leak"
                or (verdict == "stable" and report["updated"] > report["started"] + 30)
            )
        )
    assert report["verdict"] == verdict


def test_a_worker_that_forks_while_it_is_being_entered_hands_on_no_import_lock():
    run("""
        import os, signal, sys, threading, time
        from leakwatch.attach import entry
        from leakwatch.transports.spool import Spool

        is_importing = threading.Event()

        def slowly(event, arguments):
            if event == "exec" and arguments[0].co_filename.endswith("process/agent.py"):
                is_importing.set()
                time.sleep(1)

        sys.addaudithook(slowly)
        entry.enter(None)
        is_importing.wait()
        if not (pid := os.fork()):
            signal.alarm(60)
            import leakwatch.process.agent
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_a_worker_that_patches_with_gevent_as_it_is_being_entered():
    pytest.importorskip("gevent")
    program = run("""
        import os, sys, time
        import gevent.monkey, gevent.thread, gevent.threading, gevent.local, gevent.events
        from leakwatch.support.background import new_lock
        from leakwatch.attach import entry
        from leakwatch.transports.spool import Spool
        is_importing, is_patched = new_lock(), new_lock()
        is_importing.acquire(), is_patched.acquire()
        def pause(event, given):
            if event == "exec" and given[0].co_filename.endswith("monitor.py") and is_importing.locked():
                is_importing.release(), is_patched.acquire()
        sys.addaudithook(pause)
        entry.enter(Spool().path)
        while is_importing.locked():
            time.sleep(0.01)
        gevent.monkey.patch_thread()
        is_patched.release()
        while entry._agent is not None and not entry.routes.reports_upwards():
            time.sleep(0.01)
        print("entered", entry.routes.reports_upwards(), "leakwatch.process.monitor" in sys.modules)
    """)
    assert program.output == "entered True True\n"


def test_a_worker_names_itself_while_the_program_is_half_way_through_an_import(monkeypatch):
    monkeypatch.delattr("multiprocessing.process._current_process")
    assert agent._role() == ("other", None, None)
