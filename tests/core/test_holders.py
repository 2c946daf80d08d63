"""Which name a real heap's copy gives to what holds a set of blocks."""

from pathlib import Path

import pytest

from tests.core.exploring import EXPLORE, with_and_without_extension
from tests.programs import run, write

PRELUDE = f"""{EXPLORE}
    import asyncio, collections, functools, queue, types
    class Env:
        pass
    class Slotted:
        __slots__ = ("first", "log")
"""


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("e = [Env()]; e[0].log = {'obs': blocks()}", "Env.log['obs'] None"),
        ("e = Env(); vars(e); e.first, e.log = 1, blocks()", "Env.log None"),
        ("e = Slotted(); e.log = blocks()", "Slotted.log None"),
        ("Env.shared = blocks()", "Env.shared None"),
        ("by_id = dict(enumerate(blocks()))", "by_id None"),
        ("ring = collections.deque(blocks(), 120)", "ring 0.5"),
        ("q = queue.Queue(240); list(map(q.put, blocks()))", "q 0.25"),
        ("ring = collections.deque(blocks(), 60); e = Env(); e.all = list(ring)", "Env.all None"),
    ],
)
def test_the_name_and_the_cap(setup, expected):
    source = f"""{PRELUDE}
    {setup}
    found = best(explore())
    print(found.name, found.filled)
    """
    assert run(source).output == f"{expected}\n"


@pytest.mark.parametrize("log", ["blocks()", "dict(enumerate(blocks()))"])
@pytest.mark.parametrize("asks", ["pass", "vars(e)", "pickle.dumps(e)"])
def test_an_attribute_is_still_found_once_its_instance_has_been_given_a_dict(log, asks):
    source = f"""{PRELUDE}
    import pickle
    e = Env()
    e.log, e.last = {log}, None
    inspector = copy()
    {asks}
    more = blocks()
    e.log.extend(more) if isinstance(e.log, list) else e.log.update(enumerate(more, 1000))
    found = best(look(inspector))
    print(found.name, found.grew)
    """
    assert run(source).output == "Env.log True\n"


def test_a_buffer_that_a_longer_one_replaces_behind_a_view_and_a_native_object():
    source = f"""{PRELUDE}
    import numpy
    blocks()
    class Table(functools.partial):
        __slots__ = ("cache",)
    def blocks(rows):
        return Table(print, numpy.ones((rows, 8)).T)
    results = blocks(10_000)
    inspector, results = copy(), blocks(20_000)
    results.cache = {{}}
    found = best(look(inspector))
    print(found.name.partition(".")[0], found.grew, found.type)
    """
    assert run(source).output == "Table True ndarray\n"


@pytest.mark.parametrize(("call", "is_held"), [("import plugin", False), ("fill()", True)])
def test_a_librarys_registry_is_no_holder_of_what_imports_put_in_it(call, is_held):
    Path("site-packages").mkdir()
    registry = "entries = []\ndef fill(): entries.extend(map(bytes, range(4000, 4060)))"
    write(registry, "site-packages/registry.py")
    write("import registry; registry.fill()", "site-packages/plugin.py")
    source = f"""{PRELUDE}
    sys.path.append("{Path.cwd()}/site-packages")
    from registry import fill
    sampler.arm()
    {call}
    sampler.by_source(sampler.capture())
    found = look(inspect(sampler, (), also_others=True))
    print("registry.entries" in [each.name for each in found.holders])
    """
    assert run(source).output == f"{is_held}\n"


def test_the_path_does_not_lead_through_a_call_that_is_about_to_return():
    source = f"""{PRELUDE}
    def train():
        trainer = [[[Env()]]]
        trainer[0][0][0].log = blocks()
        def step(env):
            return copy()
        inspector = step(trainer[0][0][0])
        trainer[0][0][0].log += blocks()
        print(best(look(inspector)).name, best(look(inspector)).grew)
    train()
    """
    assert run(source).output == "Env.log True\n"


@pytest.mark.parametrize("copies_inside", [False, True])
@pytest.mark.parametrize("looks_inside", [False, True])
@pytest.mark.parametrize(
    ("define", "pause", "resume"),
    [
        ("def", "yield", "next(it)"),
        ("async def", "await asyncio.sleep(0)", "it.send(None)"),
        ("async def", "yield", "next(it.asend(None), None)"),
    ],
)
def test_a_local_of_a_generator_or_coroutine_whether_it_runs_or_waits(
    define, pause, resume, copies_inside, looks_inside
):
    source = f"""{PRELUDE}
    jobs, results = [], []
    {define} batches():
        seen = blocks()
        while True:
            {pause}
            seen.append(None)
            while jobs:
                results.append(jobs.pop()())
    def do(job, inside):
        jobs.append(job) if inside else results.append(job())
        {resume}
        return results.pop()
    it = batches()
    {resume}
    inspector = do(copy, {copies_inside})
    {resume}
    found = do(lambda: look(inspector), {looks_inside})
    print([(each.name, each.grew) for each in found.holders if each.shares])
    """
    assert run(source).output == "[('seen (local of batches)', True)]\n"


def test_a_local_of_the_users_coroutine_is_not_that_of_the_library_which_runs_it():
    source = f"""{PRELUDE}
    async def main():
        seen = blocks()
        print([(each.name, each.is_library_local) for each in explore().holders if each.shares])
    asyncio.run(main())
    """
    assert run(source).output == "[('seen (local of main)', False)]\n"


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("e = Env(); e.log, e.me = blocks(), e; del e", "True True False"),
        ("log = blocks()", "False False False"),
    ],
)
def test_garbage_is_found_without_running_the_collector(setup, expected):
    source = f"""{PRELUDE}
    gc.collect(), gc.disable()
    {setup}
    found = explore()
    types = found.garbage_types
    print(any(each.garbage_bytes for each in found.blocks.values()), "Env" in types, "bytes" in types)
    """
    assert run(source).output == f"{expected}\n"


@pytest.mark.parametrize(
    ("limits", "is_whole"), [("2**32, 300", True), ("2**20, 300", False), ("2**32, 0", False)]
)
def test_a_copy_is_cut_short_for_memory_or_time_and_says_so(limits, is_whole):
    source = f"""
    from leakwatch.probes.heap.copy import copy_heap
    rows = [[number] for number in range(200_000)]
    heap, _ = copy_heap({limits})
    print(heap.is_whole, len(heap.types) > 200_000)
    """
    assert run(source).output == f"{is_whole} {is_whole}\n"


def test_a_copy_outgrows_the_room_that_it_had_for_types_and_roots():
    source = """
    import sys, types
    from leakwatch.probes.heap.copy import copy_heap
    instances = [type(f"Made{number}", (), {})() for number in range(20_000)]
    sys.modules.update({f"made{number}": types.ModuleType("made") for number in range(5_000)})
    heap, _ = copy_heap(2**32, 300)
    print(sum(each.name.startswith("Made") for each in heap.object_types), len(heap.roots) > 5_000)
    """
    assert run(source).output == "20000 True\n"


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("e.me = e", "Env.me"),
        ("e.done = types.MethodType(print, e)", "Env.done.__self__"),
        ("e.draw = (lambda clip: lambda: clip)(e)", "Env.draw.<closure>.clip"),
        ("e.parts = [Slotted()]; e.parts[0].first = {'up': e}", "Env.parts[0].first['up']"),
    ],
)
def test_a_cycle_is_named_by_its_class_and_the_references_that_close_it(setup, expected):
    source = f"""{PRELUDE}
    gc.collect(), gc.disable()
    e = Env(); e.log = blocks(); {setup}; del e
    print(explore().cycle.name)
    """
    assert run(source).output == f"{expected}\n"


@with_and_without_extension
def test_a_size_and_a_rate_hold_though_the_program_runs_on_during_the_search(preamble):
    source = f"""{preamble}{PRELUDE}
    from leakwatch.model.readings import Moment
    log = blocks()
    def now():  # a step passes whenever the search lets the program run
        log.extend(blocks())
        return Moment(len(log) / 30, len(log) // 60)
    inspector = copy(now=now)
    now()
    (found,) = [each for each in look(inspector).holders if each.name == "log"]
    print(found.length, round(found.deep_bytes / found.length, -2), found.entries_per_step, found.entries_per_second)
    """
    assert run(source).output == "240 4100.0 60.0 30.0\n"


def test_a_size_leaves_out_what_something_else_keeps_alive():
    source = f"""{PRELUDE}
    import numpy
    e = Env()
    e.log = [[block, numpy.ones(2**14)] for block in blocks()]
    others = [[[[[entry[1] for entry in e.log[:20]]]]]]  # further from a name than the log is
    found = best(explore())
    print(round(found.deep_bytes / 2**17), round(found.shared_bytes / 2**17))
    """
    assert run(source).output == "62 20\n"


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("state = threading.local(); state.log = blocks()", "state.log"),
        (
            "import pickle, io; e = Env(); e.out = pickle.Pickler(io.BytesIO()); e.out.dump(blocks())",
            "Env.out",
        ),
    ],
)
def test_a_holder_whose_entries_native_code_keeps_has_the_users_name(setup, expected):
    source = f"""{PRELUDE}
    {setup}
    print({expected!r} in [each.name for each in explore().holders])
    """
    assert run(source).output == "True\n"
