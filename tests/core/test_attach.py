"""`leakwatch attach`, on real programs that know nothing of leakwatch."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.attach import leftovers, stress
from leakwatch.probes import exits, liveness
from leakwatch.transports.spool import published_spool
from tests.programs import ROOT, write
from tests.targets import PATIENCE, target

pytestmark = pytest.mark.fast_clock

NOBODY = 65534
# Calls `step` until a line comes on standard input.
LOOP = """
import select
def loop(step=int):
    while not select.select([0], [], [], 0.005)[0]:
        step()
    os.read(0, 1)
"""
IDLE = "say('ready'); loop()"
LEAKING = """
    kept = []
    def step():
        block = os.urandom(40_000)
        if {is_leaky}:
            kept.append(block)
    say("ready")
    loop(step)
"""


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@contextlib.contextmanager
def program(source, **more):
    """It is in program.py, so that its lines have a name. Its children end with it."""
    path = write(source)
    running = f"exec(compile(open({str(path)!r}).read(), {str(path)!r}, 'exec'))"
    options = "-W", "ignore:This process"  # from Python 3.12, a fork warns of the watch's threads
    with target(LOOP, running, options=options, start_new_session=True, **more) as started:
        try:
            yield started
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(started.pid, signal.SIGKILL)


class Command:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    @property
    def output(self):
        return Path(f"{self.folder}.output").read_text()

    @property
    def errors(self):
        return Path(f"{self.folder}.errors").read_text()

    def until(self, condition):
        def is_met():
            has_ended, found = self.process.poll() is not None, condition()
            assert found or not has_ended, self.output + self.errors
            return found

        return until(is_met)

    def wait_for_text(self, text):
        self.until(lambda: text in self.output + self.errors)

    def wait_for_report(self, condition):
        def look():
            with contextlib.suppress(FileNotFoundError):
                report = json.loads((self.folder / "report.json").read_text())
                return condition(report) and report

        return self.until(look)

    def wait_until_inside(self, *pids):
        def has_them(report):
            return set(pids) <= {
                it["pid"] for it in report["processes"] if it["watched"] == "inside"
            }

        return self.wait_for_report(has_them)

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.output + self.errors
        assert "Traceback" not in self.errors
        return self.output

    def interrupt(self, status=0):
        self.process.send_signal(signal.SIGINT)
        return self.finish(status)


@contextlib.contextmanager
def attach(pid, *options, folder="logs", variables=os.environ):
    folder = Path(folder).absolute()
    arguments = [
        sys.executable,
        "-m",
        "leakwatch",
        "attach",
        str(pid),
        "--log-dir",
        folder,
        *options,
    ]
    with (
        open(f"{folder}.output", "w") as output,
        open(f"{folder}.errors", "w") as errors,
        subprocess.Popen(
            arguments, stdout=output, stderr=errors, env={**variables, "PYTHONPATH": str(ROOT)}
        ) as process,
    ):
        try:
            yield Command(process, folder)
        finally:
            process.kill()


def wait_until_left(*pids):
    until(lambda: not any(map(leftovers.our_threads, pids)))


def test_the_first_account_names_what_was_there_before():
    source = """
        import numpy
        frames = numpy.ones((40, 2**20), "uint8")
        captions = [str(number) * 40 for number in range(100_000)]
        say("ready")
        loop()
    """
    with program(source) as running, attach(running.pid, "--json") as command:
        command.wait_for_text("captions")
        running.send()
        assert running.end() == ""
        report = json.loads(command.finish())  # so all else went to standard error
    assert "40 MiB   frames" in command.errors
    assert "captions: one list of 100,000 str" in command.errors
    assert (report["state"], report["processes"][0]["pid"]) == ("finished", running.pid)


@pytest.mark.fast_clock(speed=1)  # the first account waits only so long for the worker
def test_what_an_older_worker_has_allocated_is_not_taken_for_copies_of_its_parents_pages():
    source = """
        reading, writing = os.pipe()
        if not os.fork():
            own = b"x" * (100 << 20)
            os.write(writing, b".")
            while True:
                time.sleep(0.005)
        loaded_after_the_fork = b"x" * (200 << 20)
        os.read(reading, 1)
        say("ready")
        loop()
    """
    with program(source) as running, attach(running.pid, "--json") as command:
        command.wait_for_text("loaded_after_the_fork")
        assert "2 processes have" in command.errors  # the first account has the worker too
        command.interrupt()
        report = json.loads(command.finish())
    assert len(report["processes"]) == 2
    assert not report["findings"]


def test_a_leak_has_its_line_and_holder_and_reaches_the_hook_and_the_status():
    write("def note(finding): print(finding.holder, file=open('heard', 'a'))", "hooks.py")
    options = "--fail-on-leak", "--on-finding", "hooks:note", "--json"
    with (
        program(LEAKING.format(is_leaky=True)) as running,
        attach(running.pid, *options) as command,
    ):
        command.wait_for_report(lambda it: it["verdict"] == "leak" and it["findings"][0]["holder"])
        (finding,) = json.loads(command.interrupt(status=1))["findings"]
        assert running.end() == ""
    assert finding["holder"].endswith("kept")
    assert ("program.py", 4) in {(Path(it["file"]).name, it["line"]) for it in finding["sites"]}
    assert Path("heard").read_text()


def test_its_healthy_twin_is_stable():
    source = LEAKING.format(is_leaky=False)
    with program(source) as running, attach(running.pid, "--fail-on-leak") as command:
        assert not command.wait_for_report(lambda it: it["verdict"] == "stable")["findings"]
        command.interrupt()


def test_growth_that_is_ignored_is_no_leak():
    source = LEAKING.format(is_leaky=True)
    with program(source) as running, attach(running.pid, "--ignore", "kept") as command:
        report = command.wait_for_report(lambda it: it["ignored"])
        command.interrupt()
    assert report["verdict"] != "leak"


def test_a_large_worker_and_one_that_grows_later_are_entered_and_left_but_not_a_small_one():
    source = """
        def start_worker(at_first, each_turn):
            if not (pid := os.fork()):
                kept = [b"x" * at_first]
                while True:
                    kept.append(b"x" * each_turn)
                    time.sleep(0.005)
            return pid
        small, large = start_worker(0, 0), start_worker(32 << 20, 0)
        say("ready")
        loop()
        say(small, large, start_worker(0, 4096))
        loop()
    """
    with program(source) as running, attach(running.pid) as command:
        command.wait_until_inside(running.pid)
        running.send()
        small, *workers = map(int, running.line().split())
        pids = running.pid, *workers
        command.wait_until_inside(*pids)
        assert psutil.Process(small).num_threads() == 1
        command.interrupt()
        wait_until_left(*pids)
        assert not any(map(leftovers.hooked_libraries, pids))
        assert not running.has_output()


@pytest.mark.parametrize("way", stress.WAYS_TO_END_COMMAND)
def test_each_way_of_leaving_leaves_nothing(way, tmp_path):
    with contextlib.closing(stress.Target("exiting", tmp_path / "target")) as running:
        running.read()
        before = running.state()
        options = ["--seconds", "10"] * (way == "--seconds")
        with attach(running.pid, *options, variables=running.variables) as command:
            if way == "--seconds":
                command.finish()
            else:
                command.wait_until_inside(running.pid)
                changed = {name for name, now in running.state().items() if now != before[name]}
                assert running.has_our_threads()
                assert {"import tables", "files"} <= changed  # so these checks can fail
                command.process.send_signal(signal.SIGINT if way == "Ctrl-C" else signal.SIGKILL)
                command.finish(0 if way == "Ctrl-C" else -signal.SIGKILL)
        wait_until_left(running.pid)
        assert running.state() == before
        running.tell("return")
        assert running.outcome()[0][1:] == (0, "")


def test_a_killed_command_leaves_no_request_for_a_blocked_worker(tmp_path):
    source = """
        if not (worker := os.fork()):
            enough_to_be_entered = b"x" * (32 << 20)
            time.sleep(1000)
        say("ready")
        say(worker)
        loop()
    """
    with program(source) as running:
        worker = int(running.line())
        until(lambda: psutil.Process(worker).status() == psutil.STATUS_SLEEPING)
        with attach(running.pid) as command:
            command.wait_until_inside(running.pid)
            assert leftovers.links_and_requests([worker], tmp_path)
        wait_until_left(running.pid)
        assert not leftovers.links_and_requests([worker], tmp_path)


# A child tells whether it has its parent's first allocator, and then blocks, so it is never entered.
FORKING = """
    import ctypes
    def allocator():
        found = (ctypes.c_size_t * 5)()
        ctypes.pythonapi.PyMem_GetAllocator(2, found)
        return list(found)
    def fork():
        if not os.fork():
            say(os.getpid(), allocator() == first)
            time.sleep(1000)
    first = allocator()
"""
# The guest's import of one module waits until the program lets it go on.
PAUSING_AN_IMPORT = """
    import threading
    has_paused, may_go_on = threading.Event(), threading.Event()
    class Pause:
        def find_spec(self, name, *_):
            if name == "leakwatch.attach.guest":
                has_paused.set()
                sys.meta_path.remove(self)
                _imp.release_lock()  # which a fork would wait for
                may_go_on.wait()
                _imp.acquire_lock()
    import _imp
    sys.meta_path.insert(0, Pause())
    say("ready")
    while not has_paused.wait(0.005):
        pass
"""


def test_a_child_that_is_forked_during_the_watch_has_no_hook():
    source = f"{FORKING}\n    say('ready'); loop(); fork(); loop()"
    with program(source) as running, attach(running.pid) as command:
        command.wait_until_inside(running.pid)
        assert leftovers.hooked_libraries(running.pid)
        command.process.send_signal(signal.SIGSTOP)  # or it could enter the child
        running.send()
        child, has_first_allocator = running.line().split()
        assert has_first_allocator == "True"
        assert not leftovers.hooked_libraries(int(child))
        command.process.send_signal(signal.SIGCONT)
        command.interrupt()


def test_a_child_that_is_forked_during_the_first_imports_has_no_hook():
    source = f"{FORKING}{PAUSING_AN_IMPORT}\n    fork(); may_go_on.set(); loop()"
    with program(source) as running, attach(running.pid) as command:
        assert running.line().split()[1] == "True"
        command.interrupt()


@pytest.mark.parametrize("begins", ["before the call", "during the imports"])
def test_no_watch_starts_once_the_exit_has_begun(begins):
    """Its own exit handlers would not run."""
    sources = {
        "before the call": "import threading; atexit.register(say, 'ready')",
        "during the imports": f"if True:{PAUSING_AN_IMPORT}    atexit.register(may_go_on.set)",
    }
    source = f"import atexit\natexit.register(loop)\n{sources[begins]}"
    with program(source) as running, attach(running.pid) as command:
        command.wait_for_text("It is exiting.")
        assert running.end() == ""
        assert "finished after" in command.finish()


def test_nothing_is_printed_if_the_command_leaves_while_the_exit_ends_the_watch():
    """The last report is held up until the guest has seen that it must leave."""
    source = """
        say("ready")
        loop()
        from leakwatch.attach import orders
        from leakwatch.run import publisher
        from leakwatch.run.session import Session
        def leave(*arguments, leave=Session.leave):
            orders.Orders.still_hold = False
            publisher.UNHEARD_SECONDS = 0  # as if the command had long been gone
            time.sleep(0.5)
            leave(*arguments)
        Session.leave = leave
    """
    with program(source) as running, attach(running.pid) as command:
        command.wait_until_inside(running.pid)
        assert running.end() == ""
        command.finish()


def test_a_second_command_joins_and_goes_on_alone_when_the_first_is_killed():
    with program(IDLE) as running, attach(running.pid) as first:
        first.wait_until_inside(running.pid)
        with attach(running.pid, folder="second") as second:
            second.wait_for_text(f"joining the watch that reports to {first.folder}")
            second.wait_for_text(f"(pid {running.pid})")
            first.process.kill()
            second.wait_until_inside(running.pid)
            second.interrupt()
        wait_until_left(running.pid)
        assert running.end() == ""


def test_a_watch_of_the_programs_own_is_joined_and_goes_on():
    source = f"""
        sys.path.insert(0, {str(ROOT)!r})
        import leakwatch, logging
        logging.disable()
        with leakwatch.LeakWatch(log_dir="own") as watch:
            say("ready")
            loop(watch.step)
            step = watch.report.step or 0
            while (watch.report.step or 0) <= step:
                watch.step()
                time.sleep(0.005)
            say(watch.report.state)
    """
    with program(source) as running:
        until(Path("own/report.json").exists)
        with attach(running.pid) as command:
            command.wait_for_text("joining the watch")
            command.wait_for_text(f"(pid {running.pid})")
            command.interrupt()
        running.send()
        assert running.end() == "running\n"
    assert not Path("logs").exists()


def test_a_process_is_entered_once_a_watch_that_cannot_be_joined_has_ended():
    source = f"""
        sys.path.insert(0, {str(ROOT)!r})
        import leakwatch, logging
        logging.disable()
        with leakwatch.LeakWatch(log_dir="/proc/nowhere"):
            say("ready")
            loop()
        say("ended")
        loop()
    """
    with (
        program(source, variables={"_LEAKWATCH_RAISE": ""}) as running,
        attach(running.pid) as command,
    ):
        command.wait_for_report(lambda _: True)
        running.send()
        assert running.line() == "ended"
        command.until(lambda: published_spool(running.pid))
        command.interrupt()


def test_a_blocked_program_is_watched_from_outside_until_it_runs():
    with program("say('ready'); os.read(0, 1); loop()") as running:
        running.wait_until_blocked()
        with attach(running.pid) as command:
            command.wait_for_text(
                "from outside, with no lines or holders. Its main thread is blocked"
            )
            running.send()
            command.wait_until_inside(running.pid)
            command.interrupt()


def test_what_is_no_python_is_watched_from_outside():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other, attach(other.pid) as command:
        command.wait_for_text(f"watching process {other.pid} from outside")
        command.wait_for_text(f"(pid {other.pid})")
        other.stdin.close()
        assert "finished after" in command.finish()
    assert "Python" in command.errors


def test_it_ends_if_the_process_has_ended_just_as_it_begins():
    source = """if True:
        import os, subprocess
        from leakwatch.cli.attached_run import AttachedRun
        from leakwatch.settings import Settings
        ended = subprocess.Popen(["true"])
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        AttachedRun(ended.pid, Settings(), None, False).watch()
    """
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", source], env=variables, timeout=PATIENCE, check=True)


def test_no_such_process():
    with attach(2**31 - 1) as command:
        assert command.finish(status=2) == ""
    assert command.errors == f"leakwatch: there is no process {2**31 - 1}\n"


@pytest.mark.parametrize(
    ("ending", "said"),
    [("os._exit(0)", "finished after"), ("os.kill(os.getpid(), 15)", "killed by signal 15")],
)
def test_it_tells_how_the_program_ended(ending, said):
    """Nobody asks for the status meanwhile, so any kernel still has it."""
    with program(f"{IDLE}; {ending}") as running, attach(running.pid) as command:
        command.wait_until_inside(running.pid)
        running.send()
        assert said in command.finish()


def test_a_status_is_known_after_the_parent_has_asked_for_it():
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 15):
        pytest.skip("this kernel forgets it")
    with subprocess.Popen(["sh", "-c", "read line; exit 7"], stdin=subprocess.PIPE) as other:
        identity = liveness.identity_of(other.pid)
        exits.follow(other.pid)
        assert exits.status_of(identity) is None
    assert (other.returncode, exits.status_of(identity)) == (7, 7)


def test_a_program_that_is_killed_at_its_limit_gets_a_post_mortem():
    source = """
        say("ready")
        loop()
        batches = [os.urandom(2**20) for _ in range(100)]
        loop()
    """
    with program(source) as running, attach(running.pid, "--memory-limit", "100MiB") as command:
        command.wait_until_inside(running.pid)
        running.send()
        flights = "program-*/.leakwatch.flight/*.record"
        command.wait_for_report(lambda it: it["nodes"][0]["limit"]["used_bytes"] > 100 * 2**20)
        command.until(lambda: list(command.folder.glob(flights)))
        running.process.kill()
        output = command.finish()
    assert "killed by signal 9" in output
    assert "leakwatch: out of memory" in output
    assert "program.py:4" in output


def test_a_memory_error_under_ulimit_gets_a_post_mortem():
    source = """
        say("ready")
        loop()
        batches = [bytearray(2**24) for _ in range(1000)]
    """
    launcher = ["sh", "-c", 'ulimit -v 400000; exec "$@"', "sh"]
    with program(source, launcher=launcher) as running, attach(running.pid) as command:
        command.wait_for_text(f"(pid {running.pid})")
        command.wait_until_inside(running.pid)
        running.send()
        printed = running.process.stdout.read().decode()
        output = command.finish()
    assert printed.endswith("MemoryError\n")
    assert "leakwatch" not in printed
    assert "leakwatch: out of " in output
    assert "program.py:4" in output


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may attach to another user's process")
def test_root_attaches_to_another_users_process():
    if not all(path.stat().st_mode & 0o001 for path in (ROOT, *ROOT.parents)):
        pytest.skip("other users may not read this checkout")
    # That user may not be able to read this Python's own modules, so they are loaded first.
    source = f"""
        sys.path.insert(0, {str(ROOT)!r})
        import leakwatch.attach.guest, atexit, gc
        rows = [str(number) * 40 for number in range(50_000)]
        os.setgid({NOBODY})
        os.setuid({NOBODY})
        import ctypes
        ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, as if that user had started it
        {IDLE}
    """
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o755)
        with program(source) as running, attach(running.pid, folder=f"{shared}/logs") as command:
            command.wait_for_text("rows: one list of 50,000 str")
            command.interrupt()
            wait_until_left(running.pid)
            assert running.end() == ""


def test_a_slice_of_the_stress_suite(tmp_path):
    trial = stress.Trial("forking", 0, tmp_path, command_share=0).run(10)
    assert not trial.harms
    assert trial.counts["attaches"] == 10
    assert trial.counts["checks"]
