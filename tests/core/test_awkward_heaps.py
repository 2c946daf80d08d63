"""The heap's copy beside deep stacks, many threads, half-made objects and tight limits."""

import sys

import pytest

from tests.core.exploring import EXPLORE
from tests.programs import run

HELD = "[each.name for each in explore().holders if each.shares]"


@pytest.mark.parametrize("keeps", [True, False], ids=["leak", "healthy"])
@pytest.mark.parametrize("level", [5000, 2500, 0], ids=["outermost", "middle", "innermost"])
def test_a_deep_stack_has_few_roots_and_any_frame_can_be_the_holder(level, keeps):
    source = f"""{EXPLORE}
    from leakwatch.probes.heap.copy import copy_heap
    sys.setrecursionlimit(10_000)
    def descend(left):
        log = blocks() if left == {level} else None
        log = log if {keeps} else None
        if left:
            return descend(left - 1)
        print({HELD}, sum(root.is_local for _, root in copy_heap(2**32, 300)[0].roots) < 5000)
    descend(5000)
    """
    assert run(source).output == f"{['log (local of descend)'] * keeps} True\n"


@pytest.mark.parametrize("keeps", [True, False], ids=["leak", "healthy"])
def test_many_threads_have_few_roots_and_the_oldest_can_be_the_holder(keeps):
    source = f"""{EXPLORE}
    from leakwatch.probes.heap.copy import copy_heap
    started, never = threading.Semaphore(0), threading.Event()
    def work(number):
        log = None if number else blocks()
        log = log if {keeps} else None
        started.release(), never.wait()
    for number in range(300):
        threading.Thread(target=work, args=(number,), daemon=True).start()
        started.acquire()
    print({HELD}, sum(root.name == "work" for _, root in copy_heap(2**32, 300)[0].roots) < 200)
    """
    assert run(source).output == f"{['log (local of work)'] * keeps} True\n"


def test_a_block_that_many_objects_point_to_is_noted_only_a_few_times():
    source = f"""{EXPLORE}
    from leakwatch.probes.heap.copy import copy_heap
    shared = blocks()[0]
    sampler.renew()
    users = [slice(shared) for _ in range(5000)]
    hits = [hit for hit in copy_heap(2**32, 300)[0].hits if hit.address == id(shared)]
    print(sum(hit.is_the_object for hit in hits), len(hits) < 100)
    """
    assert run(source).output == "1 True\n"


def test_a_long_ring_of_garbage_is_looked_at_on_a_small_stack():
    source = f"""{EXPLORE}
    class Link:
        pass
    gc.collect(), gc.disable(), sys.setrecursionlimit(10**6), threading.stack_size(256 * 1024)
    first = last = Link()
    first.log = blocks()
    for _ in range(2500):
        last.next = Link()
        last = last.next
    last.next = first
    del first, last
    thread = threading.Thread(target=lambda: print("Link" in explore().garbage_types))
    thread.start(), thread.join()
    """
    assert run(source).output == "True\n"


def test_a_copy_while_a_greenlet_is_half_made():
    """Making one first ends those that other threads have dropped, which runs their code."""
    pytest.importorskip("greenlet")
    source = """
    import threading
    from greenlet import getcurrent, greenlet
    from leakwatch.probes.heap.copy import copy_heap
    def wait():
        try:
            getcurrent().parent.switch()
        finally:
            print(copy_heap(2**32, 300)[0].is_whole)
    waiting = [greenlet(wait)]
    waiting[0].switch()
    thread = threading.Thread(target=waiting.clear)
    thread.start(), thread.join()
    greenlet()
    """
    assert run(source).output == "True\n"


@pytest.mark.skipif(
    sys.version_info >= (3, 11), reason="later collectors leave a function its code"
)
def test_functions_are_listed_while_the_collector_has_cleared_one():
    source = """
    import ctypes
    from leakwatch.probes import _native as native
    def cleared():
        pass
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    tp_clear = get_slot(("PyType_GetSlot", ctypes.pythonapi))(type(cleared), 51)
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(tp_clear)(cleared)
    print(native.list_functions(__file__))
    """
    assert run(source).output == "[]\n"


@pytest.mark.parametrize(("limit", "size"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
@pytest.mark.parametrize("room_mib", [3, 40])
def test_a_copy_leaves_room_for_the_programs_peak_under_a_ulimit(limit, size, room_mib):
    source = f"""
    import mmap, re, resource
    from leakwatch.analysis.heap.survey import survey
    from leakwatch.probes.heap.copy import copy_heap
    def size():
        return int(re.search(r"{size}:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
    def peak():
        with mmap.mmap(-1, 200 * 2**20, mmap.MAP_PRIVATE):
            return size()
    rows = [[[number] for number in range(1000)] for _ in range(1500)]
    resource.setrlimit(resource.{limit}, (peak() + {room_mib} * 2**20, -1))
    heap, _ = copy_heap(2**32, 300)
    found = survey(heap)
    peak()
    print(found.is_whole, len(heap.types) > 10_000)
    """
    assert run(source).output == f"False {room_mib > 3}\n"
