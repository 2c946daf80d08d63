import pytest

from tests.programs import run

# Runs the explain stage over a whole heap, for a sample that it can never find.
EXPLORE = """
    import gc, sys, threading, weakref
    from leakwatch.probes.census import Census
    from leakwatch.probes.holders.inspector import Inspector
    from leakwatch.probes.tracer import Sample
    from leakwatch.readings import Line, Moment

    class Tracer:
        armed = True
        def __init__(self, objects):
            self.addresses = [2**60, *map(id, objects)]
        def samples(self, lines):
            return {at: Sample(Line(str(at == 2**60)), 16, 1e9 if at == 2**60 else 1e6, True) for at in self.addresses}

    def explore(*objects):
        inspector = Inspector()
        list(inspector.walk(Tracer(objects), [Line("True"), Line("False")]))
        list(inspector.look(Moment(0), Moment(1), True))
        Census().take(0)
        return inspector.found
"""
with_and_without_extension = pytest.mark.parametrize(
    "preamble",
    ["", "    import sys; sys.modules['leakwatch.probes._native'] = None"],
    ids=["extension", "no extension"],
)


def test_no_code_of_the_users_runs():
    program = run(EXPLORE + """
    calls = []
    def trap(name):
        def method(*arguments):
            calls.append(name)
            raise RuntimeError(name)
        return method

    names = "repr str getattr getattribute len eq bool iter getitem sizeof reversed contains".split()
    traps = {f"__{name}__": trap(name) for name in names}
    traps |= {"items": trap("items"), "values": trap("values"), "__hash__": lambda self: id(self)}
    import collections, numpy
    Meta, zoo = type("Meta", (type,), {}), []
    for base in (object, list, dict, set, tuple, collections.deque, str, bytearray, numpy.ndarray):
        lies = {name: property(trap(name)) for name in ("__class__", "maxlen", "base")}
        kind = Meta("Hostile", (base,), lies)
        zoo.append(kind(3) if base is numpy.ndarray else kind())
        zoo[-1].inner = [b"x" * n for n in range(2, 30)]
        for name, method in traps.items():
            setattr(kind, name, method)
    for name, method in (traps | {"__hash__": trap("hash")}).items():
        setattr(Meta, name, method)
    liar = type("Liar", (), {"__dict__": property(trap("dict"))})()
    keyed = {each: [b"y" * n for n in range(2, 30)] for each in zoo}
    inner = [x for each in zoo for x in object.__getattribute__(each, "inner")]
    found = explore(liar, *zoo, *inner, *(x for values in keyed.values() for x in values))
    print(found.complete, len(found.holdings) > 0, calls)
    """)  # fmt: skip
    assert program.output == "True True []\n"


def test_a_chain_a_million_deep():
    program = run(EXPLORE + """
    class Link:
        __slots__ = ("next",)
    head = last = Link()
    for _ in range(1_000_000):
        head, following = Link(), head
        head.next = following
    nested = []
    for _ in range(100_000):
        nested = [nested]
    print(type(explore(last, head.next, nested[0])).__name__)
    """)  # fmt: skip
    assert program.output == "Inspection\n"


def test_threads_that_build_tuples_and_mutate_containers_meanwhile():
    program = run(EXPLORE + """
    import collections
    sys.setswitchinterval(1e-5)
    table, ring, members, is_done = {}, collections.deque(), set(), threading.Event()
    def mutate():
        number = 0
        while not is_done.is_set():
            number += 1
            table[number] = tuple([each] for each in range(number % 70))
            ring.append(table[number]), members.add(number)
            if number > 3000:
                del table[number - 3000]
                ring.popleft(), members.remove(number - 3000)
    thread = threading.Thread(target=mutate)
    thread.start()
    completed = [explore(*list(table.values())).complete for _ in range(2)]
    counts = [Census().take(0).total for _ in range(30)]
    is_done.set(), thread.join()
    print(any(completed), min(counts) > 0)
    """)  # fmt: skip
    assert program.output == "True True\n"


@with_and_without_extension
def test_a_thread_that_returns_during_a_collection_while_its_frames_are_read(preamble):
    program = run(preamble + """
    import gc, os, queue, threading
    from leakwatch.probes.holders.roots import find_roots, resumable_locals
    go, halted, settings, latest = queue.SimpleQueue(), queue.SimpleQueue(), set(), []
    def halt():
        settings.add(gc.isenabled()), halted.put(None), go.get()
    def deep(depth):
        return deep(depth - 1) if depth else halt()
    def episode(length):
        yield halt()
    # Its locals overwrite the frames that `deep` has left.
    exec(f"def wide(): {' = '.join(f'v{n}' for n in range(1000))} = {{}}; halt()")
    def train():
        while True:
            deep(30), wide()
            latest[:] = [episode(7)]
            list(latest[0])
    def let_it_run(phase, _):
        if phase == "start" and threading.current_thread() is threading.main_thread():
            go.put(None), halted.get()
    threading.Thread(target=train, daemon=True).start()
    halted.get()
    gc.callbacks.append(let_it_run)
    functions, lengths = set(), set()
    for threshold in [*range(1, 40)] * 5:
        gc.set_threshold(threshold, 10**6, 10**6)
        functions |= {root.name for root in find_roots() if root.is_local}
        lengths |= {resumable_locals(each).get("length") for each in latest[:]}
    print({"deep", "wide", "episode"} <= functions, lengths - {None}, settings, flush=True)
    os._exit(0)
    """)  # fmt: skip
    assert program.output == "True {7} {True}\n"


@pytest.mark.parametrize("switch", ["enable", "disable"])
def test_the_collector_is_left_as_it_was_by_a_read_that_fails(switch):
    program = run(f"""
        import gc, pytest
        from leakwatch.probes.holders.uncollected import uncollected
        gc.{switch}()
        with pytest.raises(AttributeError):
            uncollected(getattr, 1, "f_back")
        print(gc.isenabled(), uncollected(getattr, 1, "real"), gc.isenabled())
    """)
    assert program.output == "{0} 1 {0}\n".format(switch == "enable")


@with_and_without_extension
def test_a_walk_keeps_nothing_alive(preamble):
    program = run(preamble + EXPLORE + """
    class Batch: pass
    def train():
        batches = [Batch() for _ in range(20)]
        watched = weakref.ref(batches[0])
        names = [each.name for each in explore(*batches).holdings]
        del batches
        print(watched(), any("batches" in name or "objects" in name for name in names))
    gc.disable()
    train()
    """)  # fmt: skip
    assert program.output == "None True\n"


def test_a_whole_diagnosis_leaves_the_collector_random_state_and_threads_alone():
    program = run("""
        import gc, glob, os, random, tempfile, threading, time, tracemalloc, leakwatch
        gc.disable()
        def state():
            spools = glob.glob(os.path.join(tempfile.gettempdir(), "leakwatch-*"))
            collections = [each["collections"] for each in gc.get_stats()]
            return (random.getstate(), gc.isenabled(), gc.get_threshold(), gc.get_debug(), collections,
                    threading.active_count(), tracemalloc.is_tracing(), tracemalloc.start, spools,
                    os.listdir("/proc/self/fd"))
        before, kept = state(), []
        with leakwatch.LeakWatch() as watch:
            while watch.report.verdict != "leak":
                kept.append(os.urandom(50_000))
                time.sleep(0.02)
        assert state() == before
    """)
    assert "held by  kept" in program.output


def test_disabled_it_is_inert(tmp_path):
    import threading

    from leakwatch import LeakWatch

    threads = threading.active_count()
    with LeakWatch(enabled=False) as watch:
        watch.step()
        assert threading.active_count() == threads
    assert (watch.report.verdict, list(tmp_path.iterdir())) == ("undecided", [])
