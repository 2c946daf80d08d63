"""Which name the walk gives to what holds a set of blocks."""

import pytest
from leakwatch.probes.holders.inspector import _blocks

from leakwatch.probes.tracer import Sample
from leakwatch.readings import Line
from tests.core.test_no_harm import EXPLORE
from tests.programs import run

PRELUDE = """
    import collections, functools, queue
    blocks = lambda: [b"x" * size for size in range(200, 260)]
    class Env:
        pass
    def holder(found):
        best = max(found.holdings, key=lambda each: sum(each.shares.values()))
        print(best.name, best.filled)
"""


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        (
            "e = [Env()]; e[0].log = {'obs': blocks()}; it = e[0].log['obs'].copy",
            "Env.log['obs'] None",
        ),
        ("Env.shared = blocks(); it = Env.shared.copy", "Env.shared None"),
        ("by_id = dict(enumerate(blocks())); it = by_id.values", "by_id None"),
        ("ring = collections.deque(blocks(), 120); it = ring.copy", "ring 0.5"),
        ("q = queue.Queue(240); list(map(q.put, blocks())); it = q.queue.copy", "q 0.25"),
        (
            "ring = collections.deque(blocks(), 60); e = Env(); e.all = list(ring); it = ring.copy",
            "Env.all None",
        ),
    ],
)
def test_the_name_and_the_cap(setup, expected):
    source = f"""{EXPLORE}{PRELUDE}
    {setup}
    Tracer.__init__, addresses = lambda *_: None, list(map(id, it()))
    Tracer.addresses = addresses
    del it
    holder(explore())
    """
    assert run(source).output == f"{expected}\n"


def test_the_path_does_not_lead_through_a_call_that_is_about_to_return():
    source = f"""{EXPLORE}{PRELUDE}
    def train():
        trainer = [[[Env()]]]
        trainer[0][0][0].log = blocks()
        inspector = Inspector()
        steps = inspector.walk(Tracer(trainer[0][0][0].log), [Line("False")])
        def step(env):
            next(steps)
        step(trainer[0][0][0])
        list(steps), list(inspector.look(Moment(0), Moment(1), True))
        holder(inspector.found)
    train()
    """
    assert run(source).output == "Env.log None\n"


@pytest.mark.parametrize("walks_inside", [False, True])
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
    define, pause, resume, walks_inside, looks_inside
):
    source = f"""{EXPLORE}{PRELUDE}
    import asyncio
    inspector, tracer, jobs = Inspector(), Tracer([]), []
    {define} batches():
        seen = blocks()
        tracer.addresses += map(id, seen)
        while True:
            {pause}
            seen.append(None)
            while jobs:
                list(jobs.pop())
    def do(job, inside):
        jobs.append(job) if inside else list(job)
        {resume}
    it = batches()
    {resume}
    do(inspector.walk(tracer, [Line("False")]), {walks_inside})
    {resume}
    do(inspector.look(Moment(0), Moment(1), True), {looks_inside})
    print([(each.name, each.grew) for each in inspector.found.holdings if each.shares])
    """
    assert run(source).output == "[('seen (local of batches)', True)]\n"


def test_a_local_of_the_users_coroutine_is_not_that_of_the_library_which_runs_it():
    source = f"""{EXPLORE}{PRELUDE}
    import asyncio
    async def main():
        seen = blocks()
        found = explore(*seen)
        print([(each.name, each.is_library_local) for each in found.holdings if each.shares])
    asyncio.run(main())
    """
    assert run(source).output == "[('seen (local of main)', False)]\n"


def test_a_stack_is_whole_although_its_generator_yields_whenever_its_thread_gets_a_turn():
    source = """
    import os, queue, sys, threading
    from leakwatch.probes.holders.roots import find_roots
    go, halted = queue.SimpleQueue(), queue.SimpleQueue()
    def episode():
        yield halted.put(None), go.get()
    def train():
        while True:
            next(episode())
    def let_it_run(frame, *_):
        if frame.f_code.co_name == "_stacks":
            go.put(None), halted.get()
            return let_it_run
    threading.Thread(target=train, daemon=True).start()
    halted.get()
    sys.settrace(let_it_run)
    print([root.name for root in find_roots() if root.is_local and root.is_users], flush=True)
    os._exit(0)
    """
    assert run(source).output == "['train', 'episode']\n"


@pytest.mark.parametrize(("compiled", "counts"), [(0, True), (2, False), (8, True)])
def test_a_compilers_garbage_counts_only_where_a_line_mostly_compiles(compiled, counts):
    line = Line("train.py", 3)
    samples = {at: Sample(line, 16, 100, True, is_compilers=at < compiled) for at in range(10)}
    assert _blocks(samples, in_garbage={0, 1})[line].garbage_bytes == 200 * counts


@pytest.mark.parametrize(("length", "is_complete"), [(40_000, True), (60_000, False)])
def test_a_walk_that_leaves_entries_out_is_not_complete(length, is_complete):
    source = f"""
    from leakwatch.probes.holders import walk
    from leakwatch.probes.tracer import Sample
    walk.MOST_ENTRIES, walk.MOST_SECONDS = 50_000, 300
    rows = [None] * {length}
    search = walk.Walk({{2**60: Sample(None, 100, 100, True)}}, [None])
    list(search.run())
    print(search.complete)
    """
    assert run(source).output == f"{is_complete}\n"
