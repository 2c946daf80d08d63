"""Our tracemalloc sessions, beside the program's own and beside NumPy's reports."""

import textwrap

import pytest

from benchmarks.boards import board
from tests.core.exploring import with_and_without_extension
from tests.core.test_watch import LEAKS, LINE
from tests.programs import run


def test_a_session_may_end_while_numpy_reports_an_array_without_the_gil():
    """That report waits for the GIL. Before 3.12.9 and 3.13.2 it crashes after a plain `stop`."""
    program = run("""
        import threading, time, tracemalloc, numpy
        from leakwatch.probes.tracemalloc_tracer import TracemallocTracer
        line, sessions, snapshots = " ".join(["15"] * 50_000), 0, TracemallocTracer()
        def parse():
            while sessions < 150:
                numpy.fromstring(line, dtype=int, sep=" ")
        thread = threading.Thread(target=parse)
        thread.start()
        while sessions < 150:
            snapshots.arm()
            kept = bytes(10**6)
            time.sleep(0.002), sum(range(20_000))
            assert sum(snapshots.by_source(None).values()) >= 10**6
            snapshots.disarm()
            sessions += 1
        thread.join()
        print(tracemalloc.is_tracing(), tracemalloc.get_traced_memory())
        tracemalloc.start()
        print(tracemalloc.get_object_traceback(bytes(len(line))) is not None)
    """)
    assert program.output == "False (0, 0)\nTrue\n"


@pytest.mark.fast_clock
def test_always_logs_a_snapshot_at_each_reading_and_leaves_a_users_session_as_it_was():
    program = run(LEAKS + """
    from leakwatch import LeakWatch  # first, or each snapshot would have all that it imports
    tracemalloc.start(3)
    early = os.urandom(999)
    with LeakWatch(snapshots="always") as watch:
        while watch.report.verdict != "leak":
            step(watch)
    assert tracemalloc.get_traceback_limit() == 3 and tracemalloc.get_object_traceback(early)
    """)  # fmt: skip
    sizes = [
        each.value
        for each in board(program.folder).Scalars(f"leakwatch/tracemalloc/{LINE}/bytes_mib")
    ]
    assert len(sizes) >= 6
    assert sizes == sorted(sizes)


def test_a_session_that_the_user_starts_during_ours_outlives_it():
    program = run("""
        import tracemalloc, leakwatch
        with leakwatch.LeakWatch(snapshots="always"):
            assert tracemalloc.is_tracing()
            tracemalloc.start(2)
        print("limit", tracemalloc.is_tracing() and tracemalloc.get_traceback_limit())
    """)
    assert "limit 2" in program.output


def test_the_programs_session_is_never_lost_to_the_start_or_end_of_ours():
    program = run("""
        import sys, threading, time, tracemalloc
        from leakwatch.probes.tracemalloc_tracer import TracemallocTracer
        sys.setswitchinterval(1e-6)
        snapshots, limits = TracemallocTracer(), []
        def ours():
            while len(limits) < 1000:
                snapshots.arm(), snapshots.disarm()
        thread = threading.Thread(target=ours)
        thread.start()
        while thread.is_alive():
            tracemalloc.start(2)
            time.sleep(0.001)
            limits.append(tracemalloc.is_tracing() and tracemalloc.get_traceback_limit())
            tracemalloc.stop()
            time.sleep(0.0001)
        print(set(limits))
    """)
    assert program.output == "{2}\n"


SUBINTERPRETER = """
        import sys, tracemalloc
        from leakwatch.probes.tracemalloc_tracer import TracemallocTracer
        interpreters = __import__("_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters")
        WORK = "exec(compile('rows = [[n] for n in range(20_000)]', 'else' + str(id(0)), 'exec'))"
        snapshots = TracemallocTracer()
"""


@with_and_without_extension
def test_there_is_no_session_beside_a_subinterpreter_and_a_note_says_so(preamble):
    program = run(textwrap.dedent(preamble) + textwrap.dedent(SUBINTERPRETER + """
        other = interpreters.create()
        snapshots.arm()
        interpreters.run_string(other, WORK)
        print(snapshots.by_source(None) == {}, "subinterpreter" in snapshots.notes[0])
        snapshots.disarm()
        interpreters.destroy(other)
    """))  # fmt: skip
    assert program.output == "True True\n"


def test_a_subinterpreter_that_is_made_during_a_session_is_left_out_of_it():
    program = run(SUBINTERPRETER + """
        import faulthandler
        faulthandler.dump_traceback_later(60, exit=True)  # before 3.12 it would wait for its own GIL
        snapshots.arm()
        other = interpreters.create()
        interpreters.run_string(other, WORK)
        kept = bytes(10**6)
        print({file for trace in tracemalloc._get_traces() for file, _ in trace[2] if file.startswith("else")})
        interpreters.destroy(other)
        print(sum(snapshots.by_source(None).values()) >= 10**6)
        snapshots.disarm()
    """)  # fmt: skip
    assert program.output == "set()\nTrue\n"


def test_a_brief_session_has_few_traces_whatever_one_call_makes_and_goes_on_afterwards():
    program = run("""
        import tracemalloc
        from leakwatch.probes.tracemalloc_tracer import TracemallocTracer
        snapshots = TracemallocTracer()
        snapshots.arm()
        numbers = list(range(300_000))
        print(50_000 < len(tracemalloc._get_traces()) < 80_000)
        del numbers
        kept = bytes(10**6)
        print(tracemalloc.get_object_traceback(kept) is not None)
    """)
    assert program.output == "True\nTrue\n"


def test_a_fork_does_not_wait_for_a_session_that_is_ending():
    program = run("""
        import os, threading, tracemalloc, warnings
        from leakwatch.probes import tracemalloc_session as session
        warnings.simplefilter("ignore")
        is_ending, has_forked = threading.Event(), threading.Event()
        def end_slowly():
            with session._changing:
                is_ending.set()
                print(has_forked.wait(30))
                session.end("ours")
        session.begin("ours", 1, True)
        threading.Thread(target=end_slowly).start()
        is_ending.wait()
        if not os.fork():
            was_tracing = session.is_tracing()
            tracemalloc.start(2)
            print(was_tracing, tracemalloc.is_tracing(), flush=True)
            os._exit(0)
        os.wait()
        has_forked.set()
    """)
    assert program.output == "False True\nTrue\n"


@pytest.mark.parametrize(("room_mib", "is_taken"), [(10, False), (1000, True)])
def test_a_snapshot_that_would_not_fit_is_left_out_with_a_note(room_mib, is_taken):
    program = run(f"""
        import resource, psutil
        from leakwatch.probes.tracemalloc_tracer import TracemallocTracer
        snapshots = TracemallocTracer(always=True)
        snapshots.arm()
        numbers = list(range(100_000))
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + {room_mib} * 2**20, -1))
        print(bool(snapshots.by_source(None)), not snapshots.notes)
    """)
    assert program.output == f"{is_taken} {is_taken}\n"
