"""What the watch itself takes of a process, and that it says so."""

import json
import re

import pytest

from leakwatch.support.boundary import Boundary
from tests.programs import run

MIB = 2**20
# Each of the watch's threads comes to run, and each of its probes.
LEAK = """
    import contextlib, os, sys, threading, tests.fast_time as time
    def address_space():
        return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    def train():
        before, most, kept, found = address_space(), 0, [], []
        import leakwatch
        with leakwatch.LeakWatch(on_finding=found.append) as watch:
            while not found:
                kept.append(os.urandom(50_000))
                watch.step(), time.sleep(0.01)
                most = max(most, address_space() - before - 50_100 * len(kept))
        print(found[0].holder, most)
    threading.stack_size(int(sys.argv[2]))
    train() if sys.argv[1] == "main" else threading.Thread(target=train).start()
"""


@pytest.mark.parametrize(
    "thread, stack_bytes", [("main", 64 * 1024), ("other", 256 * MIB)], ids=["small", "large"]
)
@pytest.mark.fast_clock
def test_a_diagnosis_takes_little_address_space_whatever_stacks_the_program_has(
    thread, stack_bytes
):
    holder, most = run(LEAK, thread, str(stack_bytes)).output.splitlines()[-1].rsplit(" ", 1)
    assert holder.startswith("kept")
    assert 16 * MIB < int(most) < 64 * MIB


PEAK = """
    import gc, os, sys, tests.fast_time as time, leakwatch
    gc.disable()
    rows, kept, found = [[] for _ in range(1_500_000)], [], []
    with leakwatch.LeakWatch(on_finding=found.append) as watch:
        while not any(each.holder for each in found):
            kept.append(os.urandom(20_000))
            watch.step(), time.sleep(0.01)
        resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        spike = len(b"x" * int(sys.argv[1]))
        watch.step()
    # Not ru_maxrss, which begins at the size of the process that started this one.
    highest_kib = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    print("figures", resident + spike, highest_kib * 1024)
"""


@pytest.mark.parametrize("spike_bytes", [0, 250 * MIB], ids=["level", "a higher peak of its own"])
@pytest.mark.fast_clock
def test_the_peak_is_the_programs_and_leaves_out_our_copy_of_the_heap(spike_bytes):
    program = run(PEAK, str(spike_bytes))
    programs, kernels = map(int, re.search(r"figures (\d+) (\d+)", program.output).groups())
    (peak,) = program.report["peaks"]
    assert peak["bytes"] == pytest.approx(programs, rel=0.1)
    if spike_bytes:
        assert peak["with_leakwatch"] is None
    else:
        assert kernels > 1.2 * programs
        assert peak["with_leakwatch"] == pytest.approx(kernels, rel=0.02)


PEAK_DURING_A_LOOK = """
    import gc, json, os, pathlib, sys, time
    from leakwatch.probes import recorder, vitals
    from leakwatch.probes.heap.copy import copy_heap
    from leakwatch.probes.spare_memory import borrowing
    from leakwatch.process.heights import Heights
    def wait_for_a_record():
        while not (saved := list(pathlib.Path().glob("*.record"))) or (
            json.loads(saved[0].read_bytes())["rss"] < 0.97 * vitals.read_other(os.getpid()).rss_bytes
        ):
            time.sleep(0.01)
    def read():
        heights.add(None, figures := vitals.read_other(os.getpid()))
        return figures
    gc.disable()
    rows, heights = [[] for _ in range(1_500_000)], Heights()
    recorder.start(os.getcwd())
    wait_for_a_record()
    before = read().rss_bytes
    with borrowing():
        copy = copy_heap(sys.maxsize)
        spike = [b"x" * 5_000_000 for _ in range(int(sys.argv[1]))]
        wait_for_a_record()
        del spike, copy
    kernels = read().high_water_bytes
    (peak,) = heights.peaks(os.getpid(), "main", (), None)
    lines = [(site.source, site.bytes) for use in peak.uses for site in use.sites]
    print(json.dumps([before, kernels, peak.bytes, lines]))
"""


@pytest.mark.parametrize("blocks", [0, 60], ids=["level", "a peak of its own"])
def test_a_peak_that_comes_and_goes_while_we_look_at_the_heap_is_the_programs(blocks):
    output = run(PEAK_DURING_A_LOOK, str(blocks)).output
    before, kernels, peak, lines = json.loads(output.splitlines()[-1])
    spike = blocks * 5_000_000
    assert kernels > before + spike + 40 * MIB
    assert peak == pytest.approx(before + spike, rel=0.06)
    assert [size for source, size in lines if source.startswith("spike =")] == (
        [pytest.approx(spike, rel=0.06)] if spike else []
    )


LIMITED = """
    import os, resource, sys, time
    def address_space():
        return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    before = address_space()
    resource.setrlimit(resource.RLIMIT_AS, (before + 400 * 2**20, -1))
    import leakwatch
    with leakwatch.LeakWatch() as watch:
        print("ours", address_space() - before)
        kept = []
        for _ in range(int(sys.argv[1])):
            kept.append(bytearray(2**20))
"""


def test_a_run_that_fits_under_its_limit_still_does():
    assert run(LIMITED, "330").report["out_of_memory"] is None


def test_a_run_that_does_not_fit_is_told_how_much_was_ours():
    program = run(LIMITED, "390", status=1)
    ours = int(re.search(r"ours (\d+)", program.output)[1])
    said = program.report["out_of_memory"]["used_by_leakwatch"]
    assert said == pytest.approx(ours, rel=0.3)
    assert f"in use, about {round(said / MIB)} MiB of it by leakwatch itself" in program.output


def test_a_probe_that_finds_the_limit_used_up_is_noted_and_only_a_fault_fails_a_test():
    boundary = Boundary()
    assert boundary.attempt("the probe", lambda: bytearray(2**60)) is None
    assert boundary.notes == ("Going without the probe (MemoryError).",)
    with pytest.raises(ValueError, match="negative count"):
        boundary.attempt("another probe", lambda: bytearray(-1))


def test_the_programs_threads_get_their_arenas_after_ours_have_come_and_gone():
    """glibc counts the threads of each arena, and aborts if a failed allocation takes that below 0."""
    source = """
        import ctypes, threading, time
        from leakwatch.support.background import start_thread
        libc, ended = ctypes.CDLL(None), []
        libc.malloc.restype, libc.malloc.argtypes = ctypes.c_size_t, [ctypes.c_size_t]
        def arena(): return libc.malloc(5000) >> 26
        def work(): ended.append((arena(), libc.malloc(2**60), libc.malloc(2**60)))
        main = arena()
        for count in range(1, 6):
            assert start_thread(work)
            while len(ended) < count:
                time.sleep(0.01)
        work()
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
        print([abs(each[0] - main) <= 1 for each in ended])
    """
    assert run(source).output == f"{[True] * 6 + [False]}\n"


def test_a_program_that_leaves_no_byte_of_its_limit_still_gets_its_post_mortem():
    source = """
        import ctypes, os, resource, leakwatch
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * os.sysconf("SC_PAGE_SIZE") + 150 * 2**20, -1))
        malloc = ctypes.PyDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        with leakwatch.LeakWatch():
            for size in (2**20, 2**16, 2**12):
                while malloc(size):
                    pass
            bytearray(2**21)
    """
    found = run(source, status=1).report["out_of_memory"]
    assert (found["limit_source"], found["at"]["line"]) == ("ulimit -v", 11)
