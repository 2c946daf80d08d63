"""Which call keeps a lost object or takes a pool's pages, in real programs with a real extension."""

import textwrap
from pathlib import Path

import pytest

from benchmarks.catalog import SCENARIOS
from tests.programs import run

PRELUDE = f"""
import gc, os, signal, sys, threading, time, tracemalloc
sys.path.insert(0, {str(SCENARIOS)!r})
from simulator import library, module
from leakwatch.analysis.heap.survey import lost_like
from leakwatch.probes import _native as native
from leakwatch.probes.heap.copy import copy_heap
from leakwatch.probes.sampler import Sampler
from leakwatch.probes.call_stepping import CallStepper

sampler = Sampler(2048)

def make():
    return os.urandom(3000)

def repeat(times):
    for _ in range(times):
        step()

def begin():
    repeat(5)
    sampler.arm()
    repeat(100)
    sources = sampler.by_source(sampler.capture())
    makers = [source for source in sources if source.line.function in ("make", "step")]
    types = [kind.address for kind in copy_heap(2**32, 300)[0].object_types if kind.address]
    return CallStepper(sampler, makers, types), {{source.line for source in makers}}

def print_keepers():
    stepping, lines = begin()
    repeat(30)
    stepping.stop()
    copy, blocks = copy_heap(2**32, 300)
    lost = lost_like(copy, stepping.still_alive(blocks), sampler.samples(lines, blocks))
    for calls in stepping.keepers(lost):
        print([call.site.source.partition("# ")[2] for call in calls if call.extension])
"""


def output(body, **environment):
    return run(PRELUDE + textwrap.dedent(body), **environment).output.splitlines()


@pytest.mark.parametrize("is_mended", [False, True])
@pytest.mark.parametrize(
    ("made", "sent"),
    [
        ("make()", "action"),
        ("{'a': {'b': [make(), make()]}}", "action"),
        ("[[make()], [make()]]", "action[1]"),
    ],
)
def test_the_call_that_keeps_an_object_among_others_that_are_handed_it(made, sent, is_mended):
    printed = output(f"""
        def send(action):
            module.send({sent}, {is_mended})  # keeps
        def step():
            action = {made}
            module.send(action, True)  # before
            for alias in [action]:
                send(alias)
            module.send(action, True)  # after
        print_keepers()
    """)
    assert printed[0] == str([] if is_mended else ["keeps"])


def test_a_call_that_runs_python_code_after_it_has_taken_the_reference():
    printed = output("""
        def step():
            action = [make()]
            sent = map(module.send, [action], [False])
            module.step(8, all(map(lambda _: str(action), sent)))  # keeps
        print_keepers()
    """)
    assert printed[0] == "['keeps']"


def test_an_object_that_no_variable_ever_had_is_put_down_to_the_call_that_last_had_it():
    printed = output("""
        def step():
            module.send(make(), False)  # keeps
            module.step(8, True)  # after
        print_keepers()
    """)
    assert printed == ["[]", "['keeps']"]


@pytest.mark.parametrize("is_mended", [False, True])
def test_the_call_that_takes_a_pools_pages_among_others_that_take_mallocs(is_mended):
    printed = output(f"""
        def step():
            batch = b"x" * 2**22
            library.take_from_pool(2**17, {is_mended})  # touches
            del batch
        repeat(2)
        sampler.arm()
        stepping = CallStepper(sampler)
        repeat(200)
        stepping.stop()
        print([call.site.source.partition("# ")[2] for size, call in stepping.touching() if size > 2**23])
    """)
    assert printed == [str([] if is_mended else ["touches"])]


def test_it_harms_neither_signals_threads_forks_tracing_nor_the_lives_of_objects():
    printed = output(
        """
        class Buffer:
            def __init__(self): self.data = [make()]
            def __del__(self): deaths.append(threading.get_ident())
        deaths, handled, lines = [], [], []
        def step():
            before = len(deaths)
            Buffer()
            assert deaths[before:] == [threading.get_ident()]
            module.send(make(), False)
        stepping, _ = begin()
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(1))
        for _ in range(20):
            step()
            signal.raise_signal(signal.SIGUSR1)
        thread = threading.Thread(target=repeat, args=(5,))
        thread.start(), thread.join()
        if not (pid := os.fork()):
            sampler.arm(), repeat(20), os._exit(0)
        print(os.waitpid(pid, 0)[1], len(handled), sys.gettrace(), sys.getprofile())
        tracemalloc.stop()  # which takes our hooks out with its own
        repeat(20), gc.collect(), repeat(20)
        print(stepping.goes_on)
        begin()  # and the program ends meanwhile
        repeat(2)
    """,
        PYTHONTRACEMALLOC="1",
    )
    assert printed == ["0 20 None None", "False"]


def test_a_native_stack_is_that_of_the_blocks_which_stay():
    Path("wrapped.c").write_text("""
        #include <stdlib.h>
        void *volatile last;
        __attribute__((noinline)) void checked_malloc(void) { last = malloc(9000); }
        __attribute__((noinline)) void scratch(void) { checked_malloc(); free(last); last = 0; }
        __attribute__((noinline)) void contacts(void) { checked_malloc(); last = 0; }
        void solve(void) { scratch(), scratch(), contacts(), scratch(); last = 0; }
    """)
    printed = output("""
        import ctypes, subprocess
        subprocess.run("cc -O1 -shared -fPIC wrapped.c -o wrapped.so".split(), check=True)
        wrapped = ctypes.CDLL("./wrapped.so")
        def step():
            wrapped.solve()
        sampler.arm()
        repeat(500)
        sources = sampler.by_source(sampler.capture())
        site = sampler.origin(max(sources, key=sources.get).line).site
        print(site.native, *site.native_stack[:3], sep="\\n")
    """)
    assert [each.partition(": ")[2] for each in printed] == [
        *("contacts", "checked_malloc", "contacts", "solve")
    ]


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.Popen(['true'])",
        "os.posix_spawn('/bin/true', ['true'], {})",
        "os.fork() or os._exit(0)",
    ],
)
def test_a_child_process_is_counted_at_its_line_until_it_is_waited_for(start):
    printed = output(f"""
        import subprocess
        from leakwatch.model.readings import Pool
        def step():
            children.append({start})
        def count():
            sources = sampler.by_source(sampler.capture()).items()
            print([(it.line.function, amount) for it, amount in sources if it.pool is Pool.PROCESS])
        children = []
        sampler.arm()
        repeat(3), count()
        [os.waitpid(getattr(child, "pid", child), 0) for child in children], count()
    """)
    assert printed == ["[('step', 3.0)]", "[]"]
