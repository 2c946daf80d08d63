"""An exception of the program's own reaches the program, wherever in our code it lands."""

import pytest

from leakwatch.support.boundary import RAISE_VARIABLE
from tests import programs

# Python runs a signal's handler as a function begins, and after a call to C. A profile function is
# called at just those points, so it can raise at each of them in turn.
AT_EACH_POINT = """
        import itertools, os, signal, sys, time
        def at_each_point(action, prepare=lambda: None):
            "Yields the function that was interrupted, until a run of `action` has no more points."
            for number in itertools.count():
                points, raised = itertools.count(), []
                def interrupt(frame, event, _):
                    is_point = event in ("call", "c_return") and frame.f_code.co_filename != __file__
                    if is_point and next(points) == number:
                        raised.append((frame.f_code.co_name, event))
                        raise TimeoutError(number)
                prepare()
                try:
                    sys.setprofile(interrupt)
                    action()
                    sys.setprofile(None)
                except TimeoutError as error:
                    assert error.args == (number,)
                    yield raised[0]
                else:
                    assert not raised, f"swallowed in {raised}"
                    return
"""


def run(source, **environment):
    """With the boundary catching as it does for users, or it would let everything through."""
    program = programs.run(source, **environment, **{RAISE_VARIABLE: ""})
    assert "Training goes on" not in program.output
    return program


def test_at_any_point_of_a_start_or_an_end_it_arrives_and_the_watch_is_over():
    program = run(AT_EACH_POINT + """
        from leakwatch import LeakWatch
        watches, mask = [], signal.pthread_sigmask(signal.SIG_BLOCK, ())
        def use():
            with watches[-1]:
                pass
        for point in at_each_point(use, lambda: watches.append(LeakWatch())):
            if point == ("__exit__", "call"):  # as with any context manager, it has not run at all
                watches[-1].__exit__(None, None)
            with LeakWatch() as following:
                assert following._watch.session.members == (following._watch,), point
            assert following.report.state == "finished", point
            assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == mask, point
        print("points", len(watches) > 20)
    """)  # fmt: skip
    assert "points True" in program.output
    assert program.report["state"] == "finished"


def test_at_any_point_of_a_step_that_takes_a_reading_it_arrives_and_readings_go_on():
    program = run(AT_EACH_POINT + """
        from leakwatch import LeakWatch
        def ask_for_a_reading():
            time.sleep(0.02)  # for the last one to end
            progress.request_reading = due
        with LeakWatch() as watch:
            progress = watch._watch.progress
            while not (due := progress.request_reading):
                time.sleep(0.05)
            points = list(at_each_point(lambda: watch.step(), ask_for_a_reading))
            ask_for_a_reading()
            while progress.request_reading:
                watch.step()
        print("points", len(points) > 2)
    """)  # fmt: skip
    assert "points True" in program.output


@pytest.mark.parametrize("side", ["parent", "child"])
def test_at_any_point_of_our_fork_hooks_it_arrives_once_the_fork_has_returned(side):
    program = run(f"""
        import itertools, os, sys, leakwatch
        os.register_at_fork(after_in_parent=lambda: len(""), after_in_child=lambda: len(""))
        parent, ours = os.getpid(), os.path.dirname(leakwatch.__file__)
        with leakwatch.LeakWatch():
            for number in itertools.count():
                points, raised, caught = itertools.count(), [], False
                def interrupt(frame, event, _):
                    is_ours = frame.f_code.co_filename.startswith(ours)
                    if is_ours and event != "c_call" and (os.getpid() == parent) == {side == "parent"}:
                        if event != "return" and next(points) == number:
                            raised.append(number)
                            raise TimeoutError
                try:
                    sys.setprofile(interrupt)
                    os.fork()
                    sys.setprofile(None)
                except TimeoutError:
                    caught = True
                if os.getpid() != parent:
                    os._exit(2 if caught != bool(raised and {side == "child"}) else caught)
                in_child = os.waitstatus_to_exitcode(os.wait()[1])
                assert in_child < 2 and caught == bool(raised), number
                if not (caught or in_child):
                    break
        print("points", number > 2)
    """)
    assert "points True" in program.output


def test_a_signal_that_comes_during_a_fork_is_not_lost_in_a_module_that_we_import():
    program = run("""
        import ctypes, os, signal
        def on_signal(*_):
            raise TimeoutError
        signal.signal(signal.SIGUSR1, on_signal)
        # The first hook after the fork sends it, and leaves it to the next Python code to handle.
        import functools
        send = functools.partial(getattr(ctypes.CDLL(None), "raise"), int(signal.SIGUSR1))
        os.register_at_fork(after_in_parent=send)
        import leakwatch
        with leakwatch.LeakWatch():
            try:
                os.fork() or os._exit(0)
                os.wait()
            except TimeoutError:
                print("arrived")
    """)
    assert "arrived" in program.output


def test_an_exception_sent_by_another_thread_arrives_during_a_start():
    program = run("""
        import ctypes, threading, time
        from leakwatch import LeakWatch
        main = threading.get_ident()
        def slow_folder():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(main), ctypes.py_object(TimeoutError))
            time.sleep(0.3)
        watch = LeakWatch()._watch
        try:
            watch.start(framework_dir=slow_folder)
        except TimeoutError:
            print("arrived; running", watch.is_running)
    """, LEAKWATCH_LOG_DIR="")  # fmt: skip
    assert "arrived; running False" in program.output


def test_a_job_that_uses_the_programs_objects_is_finished_before_the_exception_arrives():
    program = run("""
        import os, signal, time
        from leakwatch.support.boundary import Boundary
        done = []
        def on_signal(*_):
            done.append("handler")
            raise TimeoutError
        def job():
            os.kill(os.getpid(), signal.SIGUSR1)
            while not done:
                time.sleep(0.01)
            done.append("job")
        signal.signal(signal.SIGUSR1, on_signal)
        try:
            Boundary().run_on_own_thread(job)
        except TimeoutError:
            print(done)
    """)
    assert "['handler', 'job']" in program.output


def test_a_watch_opens_no_file_on_the_programs_thread():
    program = run("""
        import sys, threading
        from leakwatch import LeakWatch
        main, touched, watch = threading.get_ident(), [], LeakWatch()
        def audit(event, arguments):
            if event in ("open", "os.scandir", "os.listdir") and threading.get_ident() == main:
                touched.append(arguments[0])
        sys.addaudithook(audit)
        with watch:
            watch.step()
        print("touched", touched)
    """)
    assert "touched []" in program.output


def test_none_is_swallowed_during_a_check():
    program = run("""
        import os, sys, leakwatch
        from leakwatch import check_callable
        ours, kept, places = os.path.dirname(leakwatch.__file__), [], set()
        def note(frame, event, _):
            if frame.f_code.co_filename.startswith(ours):
                places.add(os.path.relpath(frame.f_code.co_filename, ours))
        sys.setprofile(note)
        report = check_callable(lambda: kept.append(bytes(10_000)), seconds=1, raise_on_leak=False)
        sys.setprofile(None)
        # These are where errors are caught.
        probes = {"probes/procfs.py", "probes/free_blocks.py", "probes/symbols.py", "files.py"}
        print(report.verdict, sorted(places & probes), "checks/checker.py" in places)
    """)
    assert program.output.endswith("leak [] True\n")


@pytest.mark.parametrize("kind", ["ValueError", "TypeError", "KeyError", "OSError"])
def test_at_any_point_of_reading_the_settings_it_arrives(kind):
    source = (
        AT_EACH_POINT.replace("TimeoutError", kind)
        + f"""
        from leakwatch import LeakWatch
        def make():
            LeakWatch(planned_steps="1,000", memory_limit="2 GiB", enabled=1, ignore="a, b")
        if {kind} is TypeError:  # `Path` catches that one itself, in some releases of Python
            del os.environ["LEAKWATCH_LOG_DIR"]
        make()  # so that no pattern has yet to be compiled
        print("points", len(list(at_each_point(make))) > 20)
    """
    )
    assert "points True" in run(source).output
