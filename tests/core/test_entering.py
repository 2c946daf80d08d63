"""A function is called in another Python process, which comes to no harm."""

import contextlib
import glob
import os
import signal
import subprocess
import sys

import pytest

from leakwatch.attach.remote.call import Call
from leakwatch.attach.remote.interpreter import CannotEnter, find_interpreter
from tests.programs import ROOT
from tests.targets import SLEEPING, Target, target, until

BUSY = """
say("ready")
while is_running:
    pass
"""
# Or each system call of our import would wait 5 ms for the GIL.
QUICK_TURNS = "sys.setswitchinterval(1e-4)\n"
BLOCKED = """
say("ready")
os.read(0, 1)
for _ in range(2):
    say("woken")
"""


def requests_for(pid):
    return glob.glob(f"/dev/shm/leakwatch-call-*-{pid}") + glob.glob(
        f"/dev/shm/leakwatch-call-*-{pid}-*"
    )


@pytest.mark.parametrize("loop", [BUSY, SLEEPING], ids=["busy", "sleeping"])
def test_it_is_entered_again_and_again_and_nothing_is_left(loop):
    with target(QUICK_TURNS, loop) as program:
        descriptors = os.listdir(f"/proc/{program.pid}/fd"), os.listdir("/proc/self/fd")
        for number in range(40):  # more than the queue has slots
            assert program.evaluate(f"{number} + 1") == str(number + 1)
        until(lambda: len(os.listdir(f"/proc/{program.pid}/task")) == 1)
        assert descriptors == (os.listdir(f"/proc/{program.pid}/fd"), os.listdir("/proc/self/fd"))
        assert not requests_for(program.pid)
        assert program.finish() == ""


def test_several_are_entered_at_once():
    with contextlib.ExitStack() as stack:
        programs = [stack.enter_context(target(SLEEPING)) for _ in range(3)]
        calls = [stack.enter_context(each.ask(argument=str(each.pid))) for each in programs]
        until(lambda: all(call.has_started() for call in calls))
        assert [each.line() for each in programs] == [str(each.pid) for each in programs]


def test_the_thread_is_hidden_and_what_it_raises_is_not_printed():
    source = """
        import signal, threading
        main, seen = _thread.get_ident(), set()
        def trace(frame, event, argument):
            if _thread.get_ident() != main or "leakwatch" in frame.f_code.co_filename:
                seen.add(frame.f_code.co_filename)
        getattr(threading, "setprofile_all_threads", threading.setprofile)(trace)
        sys.setprofile(trace)
    """
    with target(source, SLEEPING, "say(seen)") as program:
        assert program.evaluate("open('/proc/thread-self/comm').read().strip()") == "leakwatch"
        assert program.evaluate("signal.SIGINT in signal.pthread_sigmask(0, ())") == "True"
        assert program.evaluate("len(threading.enumerate())") == "1"
        program.call("__main__:tell", "1 / 0")
        assert program.finish() == "set()\n"


def test_a_blocked_main_thread_runs_it_on_waking_and_one_call_serves_every_attempt():
    with target(BLOCKED, SLEEPING) as program:
        program.wait_until_blocked()
        for _ in range(40):
            with program.ask(argument="withdrawn") as call:
                assert not call.has_started()
        with pytest.raises(ValueError, match="closed"):
            call.has_started()
        with program.ask("__main__:finish") as call:
            with pytest.raises(CannotEnter, match="Another leakwatch"):
                program.ask()
            program.send()
            until(call.has_started)
        assert program.end() == "woken\nwoken\nready\n"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="only the main thread serves the queue")
def test_another_thread_runs_it_while_the_main_one_waits():
    source = """
        import threading
        def work():
            say("ready")
            while is_running:
                time.sleep(0.002)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """
    with target(source) as program:
        assert program.finish() == ""


@pytest.mark.parametrize("ending", ["call.close()", "os.kill(os.getpid(), 9)"])
def test_a_late_call_does_nothing(ending):
    report = "say('leakwatch' in sys.modules, len(os.listdir('/proc/self/task')))"
    with target(BLOCKED, report) as program:
        program.wait_until_blocked()
        asker = f"""if True:
            import os
            from leakwatch.attach.remote import call, interpreter
            call = call.Call(interpreter.find_interpreter({program.pid}), "__main__:say", "late")
            print("asked", flush=True)
            {ending}
        """
        asked = subprocess.run([sys.executable, "-c", asker], cwd=ROOT, capture_output=True)
        assert asked.stdout == b"asked\n"
        assert program.end() == "woken\nwoken\nFalse 1\n"
        assert not requests_for(program.pid)


def test_no_exception_of_a_signal_handler_is_lost():
    source = """
        import signal
        raised = caught = 0
        is_armed = False
        def interrupt(*_):
            global raised, is_armed
            if is_armed:
                is_armed = False
                raised += 1
                raise TimeoutError
        def spin():
            global is_armed
            is_armed = True
            while is_armed:
                pass
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        say("ready")
        while is_running:
            try:
                spin()
            except TimeoutError:
                caught += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        say(raised - caught, caught > 0)
    """
    with target(QUICK_TURNS, source) as program:
        for _ in range(100):
            assert program.evaluate("1") == "1"
        assert program.finish() == "0 True\n"


def test_a_child_that_inherits_the_call_does_nothing():
    source = """
        import itertools, operator
        say("ready")
        # No bytecode runs between the two, and so no pending call.
        _, child = itertools.starmap(operator.methodcaller.__call__, [
            (operator.methodcaller("read", 0, 1), os), (operator.methodcaller("fork"), os)
        ])
        if not child:
            say("leakwatch" in sys.modules, len(os.listdir("/proc/self/task")))
            os._exit(0)
        os.wait()
        while is_running:
            time.sleep(0.002)
    """
    with target(source) as program:
        program.wait_until_blocked()
        with program.ask("__main__:finish") as call:
            program.send()
            until(call.has_started)
        assert program.end() == "False 1\n"


def test_a_child_that_another_thread_has_forked_is_entered():
    source = """
        import threading, warnings
        warnings.simplefilter("ignore")
        def fork():
            if child := os.fork():
                os.waitpid(child, 0)
                return
            say("ready")
            say(os.getpid())
            parent = os.getppid()
            while is_running and os.getppid() == parent:
                time.sleep(0.002)
            os._exit(0)
        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()
    """
    with target(source) as program:
        child = Target(program.process)
        child.pid = int(program.line())
        assert child.evaluate("os.getpid()") == str(child.pid)
        assert child.finish() == ""


@pytest.mark.parametrize("turns", [0, 1, 10])
def test_it_may_exit_as_it_is_entered(turns):
    source = f"""
        say("ready")
        os.read(0, 1)
        for _ in range({turns}):
            time.sleep(0.001)
    """
    with target(source) as program:
        program.wait_until_blocked()
        with program.ask("leakwatch.attachment:say_nothing") as call:
            assert program.end() == ""
            with pytest.raises(CannotEnter):
                call.has_started()
        assert not requests_for(program.pid)


def test_it_is_entered_under_tracemalloc():
    with target(SLEEPING, options=["-X", "tracemalloc"]) as program:
        assert program.finish() == ""


def test_none_of_its_own_pending_calls_is_lost_or_repeated():
    source = """
        import ctypes
        added = ran = 0
        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
        def count(_):
            global ran
            ran += 1
            return 0
        def add():
            global added
            failed = ctypes.pythonapi.Py_AddPendingCall(count, None)
            added += not failed
        os.set_blocking(0, False)
        add()
        say("ready")
        while is_running:
            add()
            try:
                os.read(0, 1)
                break
            except BlockingIOError:
                pass
        say("quiet")
        while is_running:
            time.sleep(0.002)
        say(added - ran)
    """
    with target(QUICK_TURNS, source) as program:
        for _ in range(20):
            try:
                assert program.evaluate("1") == "1"
            except CannotEnter as refusal:
                assert sys.version_info < (3, 12) and "pending calls" in str(refusal)
                break
        program.send()
        assert program.line() == "quiet"
        assert program.finish() == "0\n"


def test_a_stopped_process_is_refused_until_it_goes_on():
    with target(SLEEPING) as program:
        interpreter = find_interpreter(program.pid)
        program.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, program.pid, os.WSTOPPED)
        with pytest.raises(CannotEnter, match="kill -CONT"):
            Call(interpreter, "__main__:say", "")
        program.process.send_signal(signal.SIGCONT)
        assert program.finish() == ""


def test_a_process_that_executes_another_program_is_given_up():
    source = """
        import itertools, operator
        say("ready")
        _, _ = itertools.starmap(operator.methodcaller.__call__, [
            (operator.methodcaller("read", 0, 1), os),
            (operator.methodcaller("execv", "/bin/sh", ["sh", "-c", "echo replaced; read line"]), os),
        ])
    """
    with target(source) as program:
        program.wait_until_blocked()
        with program.ask() as call:
            program.send()
            assert program.line() == "replaced"
            with pytest.raises(CannotEnter, match="another program"):
                call.has_started()
