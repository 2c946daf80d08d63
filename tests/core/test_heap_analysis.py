"""Holders, garbage and lost references, on made-up heaps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leakwatch.analysis.heap.holders import blocks_by_line
from leakwatch.model.heap import Flag, Root, RootKind
from leakwatch.model.readings import Sample
from leakwatch.support.extension import AVAILABLE

if not AVAILABLE:
    pytest.skip("the extension is not built", allow_module_level=True)

from tests.core.heaps import (
    DICT,
    ENV,
    LINE,
    LOCALS,
    MAIN,
    TEMPORARIES,
    Heap,
    Node,
    block,
    blocks,
    list_of,
    namespace,
)

LIBRARY = Root(RootKind.MODULE, "library", owner="library")
OURS = Root(RootKind.MODULE, "leakwatch.run.session", owner="leakwatch")
TRAIN = Root(RootKind.LOCALS, "train")
STEP = Root(RootKind.LOCALS, "step", depth=1)
UNFINISHED = Root(RootKind.TEMPORARIES, "load")


def names(heap):
    return [each.name for each in heap.holders()]


@pytest.mark.parametrize("added", [0, 10])
def test_a_holder_has_its_name_size_and_rate(added):
    log = blocks(20)
    heap = Heap({MAIN: namespace(envs=list_of([namespace(ENV, log=log)]))})
    log.children |= {20 + number: block() for number in range(added)}
    (holder,) = heap.holders()
    assert (holder.name, holder.length, holder.grew) == ("Env.log", 20 + added, bool(added))
    assert (holder.shares, holder.deep_bytes) == ({LINE: 20_000}, 1000 * (20 + added))
    assert (holder.entries_per_second, holder.entries_per_step) == (
        (5, 1) if added else (None, None)
    )


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (LIBRARY, MAIN, "second"),
        (OURS, LIBRARY, "library.second"),
        (TRAIN, MAIN, "second"),
        (TRAIN, STEP, "first (local of train)"),
        (LIBRARY, STEP, "second (local of step)"),
    ],
)
def test_of_two_names_the_users_longest_lived_is_given(first, second, expected):
    log = blocks()
    roots = {
        root: namespace(LOCALS if root.is_local else DICT, **{name: log})
        for name, root in {"first": first, "second": second}.items()
    }
    assert names(Heap(roots)) == [expected]


@pytest.mark.parametrize("flag", [Flag.CAPPED, Flag.LIKE_LOCALS])
def test_a_longer_path_is_preferred_to_one_through_a_ring_or_a_copy_of_locals(flag):
    log = blocks()
    near = list_of(log.children.values(), flags=flag)
    assert names(Heap({MAIN: namespace(near=near, env=namespace(ENV, log=log))})) == ["Env.log"]


def test_a_ring_is_as_full_as_its_cap_says():
    (holder,) = Heap({MAIN: namespace(ring=blocks(20, flags=Flag.CAPPED, capacity=80))}).holders()
    assert (holder.name, holder.filled) == ("ring", 0.25)


def test_the_same_list_in_each_env_is_one_holder():
    logs = [blocks(10) for _ in range(4)]
    heap = Heap({MAIN: namespace(envs=list_of(namespace(ENV, log=log) for log in logs))})
    for log in logs:
        log.children[10] = block()
    assert [(each.name, each.length) for each in heap.holders()] == [("Env.log", 44)]


@pytest.mark.parametrize(
    ("outside_references", "is_whole", "is_garbage"),
    [(0, True, True), (1, True, False), (0, False, False)],
    ids=["a cycle", "native code holds it", "the copy was cut short"],
)
def test_garbage_is_what_only_a_cycle_holds(outside_references, is_whole, is_garbage):
    env = Node(ENV, {"frame": block()}, outside_references=outside_references)
    env.children["itself"] = env
    found = Heap({MAIN: namespace()}, [env], is_whole).survey
    assert (found.reached, len(found.in_garbage)) == (frozenset(), is_garbage)
    assert ("Env" in found.garbage_types) == is_garbage


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_frames_temporary_is_followed_only_if_it_explains_a_reference(is_stale):
    rows = blocks(outside_references=not is_stale)
    cycle = namespace(ENV, rows=rows) if is_stale else namespace(ENV)
    cycle.children["itself"] = cycle
    heap = Heap({UNFINISHED: Node(TEMPORARIES, {0: rows})}, [cycle])
    assert names(heap) == ([] if is_stale else ["<list> (local of load)"])
    assert len(heap.survey.in_garbage) == 20 * is_stale


def test_a_secret_in_a_key_is_masked():
    heap = Heap({MAIN: namespace(pools=Node(DICT, {"postgres://me:hunter2@db/runs": blocks()}))})
    next(node for node in heap.nodes if len(node.children) == 20).children[20] = block()
    assert names(heap) == ["pools['postgres://me:***@db/runs']"]


@given(
    st.lists(st.lists(st.integers(0, 11), max_size=3), min_size=12, max_size=12),
    st.sets(st.integers(0, 11), max_size=2),
    st.sets(st.integers(0, 11), max_size=2),
)
def test_any_graph_is_split_as_the_collector_would(edges, named, held_natively):
    nodes = [
        Node(ENV, bytes=8, is_sampled=True, outside_references=at in held_natively)
        for at in range(12)
    ]
    for node, targets in zip(nodes, edges, strict=True):
        node.children = {f"field{at}": nodes[target] for at, target in enumerate(targets)}

    def reachable(starts):
        found = list(starts)
        for at in found:
            found += set(edges[at]) - set(found)
        return {nodes[at].address for at in found}

    found = Heap({MAIN: namespace(**{f"name{at}": nodes[at] for at in named})}, nodes).survey
    assert found.reached == reachable(named)
    assert found.in_garbage == reachable(range(12)) - reachable(named | held_natively)
    tops = [at for at, step in enumerate(found.paths.steps) if step.parent == 0]
    assert sum(found.contents[at].bytes for at in tops) == 8 * len(found.reached)


@given(st.lists(st.lists(st.integers(0, 7), max_size=3), min_size=8, max_size=8))
def test_in_any_graph_an_objects_own_bytes_are_those_that_would_go_with_it(edges):
    nodes = [Node(ENV, bytes=8, is_sampled=True) for _ in edges]
    for node, targets in zip(nodes, edges, strict=True):
        node.children = {f"field{at}": nodes[target] for at, target in enumerate(targets)}

    def reachable(without):
        found = [at for at in (0, 1) if nodes[at].address != without]
        for at in found:
            found += {it for it in edges[at] if nodes[it].address != without} - set(found)
        return len(found)

    found = Heap({MAIN: namespace(first=nodes[0], second=nodes[1])}).survey
    for step, contents in zip(found.paths.steps, found.contents, strict=True):
        assert contents.own_bytes == 8 * (reachable(None) - reachable(step.address))


@pytest.mark.parametrize(("compiled", "counts"), [(0, True), (2, False), (8, True)])
def test_a_compilers_garbage_counts_only_where_a_line_mostly_compiles(compiled, counts):
    samples = {at: Sample(LINE, 16, 100, True, is_from_compiler=at < compiled) for at in range(10)}
    assert (
        blocks_by_line(samples, in_garbage={0, 1}, keepers={})[LINE].garbage_bytes == 200 * counts
    )
