import functools
import itertools
import json
import os
import queue
import sys
import threading
import weakref
from collections import deque
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest

from leakwatch import Report, check_callable, check_env
from leakwatch.checks import checker
from leakwatch.checks.entry_types import MOST_OBJECTS_IN_ENTRY
from leakwatch.probes.sampler import Sampler
from leakwatch.report import Limit
from tests.core.test_command_line import command
from tests.core.test_page_contents import pictures
from tests.programs import ROOT, run

MADE = []


class Env(gym.Env):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, leaks_in=None, size=20_000, render_mode=None):
        self.leaks_in, self.size, self.render_mode, self.log = leaks_in, size, render_mode, []
        if leaks_in == "make and close":
            MADE.append(os.urandom(size))

    def note(self, call):
        if call == self.leaks_in:
            self.log.append(os.urandom(self.size))

    def reset(self, *, seed=None, options=None):
        self.note("reset")
        self.episode = []
        return 0, {}

    def step(self, action):
        self.note("step")
        self.episode.append(os.urandom(500))
        return 0, 0.0, len(self.episode) == 20, False, {}

    def render(self):
        self.note("render")


class Pair(pettingzoo.ParallelEnv):
    metadata, possible_agents, render_mode = {}, ["a", "b"], None

    def __init__(self, is_leaky):
        self.is_leaky, self.log, self.space = is_leaky, [], gym.spaces.Discrete(2)

    def action_space(self, agent):
        return self.space

    def reset(self, seed=None, options=None):
        self.agents, self.steps = self.possible_agents[:], 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.steps += 1
        self.log += [os.urandom(20_000)] * self.is_leaky
        zeros, ended = dict.fromkeys(actions, 0), dict.fromkeys(actions, self.steps == 9)
        self.agents = [] if self.steps == 9 else self.agents
        return zeros, zeros, ended, dict.fromkeys(actions, False), {agent: {} for agent in actions}


@pytest.mark.parametrize("call", ["step", "reset", "render", "make and close", None])
def test_the_call_that_leaks_is_named_with_its_bytes(call):
    report = check_env(Env, {"leaks_in": call}, seconds=0.5, raise_on_leak=False)
    MADE.clear()
    expected = [(call, pytest.approx(20_000, rel=0.25))] if call else []
    assert [(finding.call, finding.per_step) for finding in report.findings] == expected
    assert all(finding.holder.endswith(("Env.log", "MADE")) for finding in report.findings)


@pytest.mark.parametrize("is_leaky", [True, False])
@pytest.mark.parametrize(
    "wrap", [lambda env: env, pettingzoo.utils.parallel_to_aec], ids=["parallel", "turns"]
)
def test_pettingzoo(wrap, is_leaky):
    report = check_env(lambda: wrap(Pair(is_leaky)), seconds=0.5, raise_on_leak=False)
    assert [finding.call for finding in report.findings] == ["step"] * is_leaky


def test_the_growth_that_it_provokes_is_capped():
    kept = []
    with pytest.raises(AssertionError, match=r"leak in <lambda>: 1 MiB per call"):
        check_callable(lambda: kept.append(b"x" * (2**20 + len(kept) % 2)), seconds=30)
    assert len(kept) < 300


def test_a_check_that_would_run_out_of_memory_stops_with_no_all_clear(monkeypatch):
    kept = []
    monkeypatch.setattr(checker, "read_limit", lambda: Limit("cgroup", 2**27, len(kept) * 2**24))
    report = check_callable(lambda: kept.append(os.urandom(2**24)))
    assert (report.verdict, len(kept) < 8) == ("undecided", True)
    assert "memory would have run out" in str(report)


def test_a_watch_that_starts_a_trace_does_not_end_a_checks():
    kept, of_watch = [], Sampler()
    try:
        report, _ = by_type(lambda: (kept.append(os.urandom(50_000)), of_watch.arm()))
    finally:
        of_watch.disarm()
    assert [finding.sites[0].function for finding in report.findings] == ["<lambda>"]


@pytest.mark.parametrize("is_leaky", [True, False])
@pytest.mark.parametrize("once", ["time.sleep(0.2)", "kept.append(os.urandom(2**24))"])
def test_one_slow_or_large_call_does_not_cut_the_check_short(once, is_leaky):
    run(f"""
    import itertools, os, time, leakwatch
    kept, numbers = [], itertools.count()
    def call():
        if next(numbers) == 1:
            {once}
        if {is_leaky}:
            kept.append(os.urandom(1000))
    report = leakwatch.check_callable(call, seconds=2, raise_on_leak=False)
    assert report.verdict == {"leak" if is_leaky else "stable"!r}, report
    """)


@pytest.mark.parametrize("is_leaky", [True, False])
def test_older_garbage_that_takes_two_collections_does_not_hide_a_leak(is_leaky):
    run(f"""
    import gc, os, time, weakref, leakwatch
    class Cycle:
        def __init__(self, size):
            self.itself, self.data = self, [os.urandom(1000) for _ in range(size)]
    gc.set_threshold(10**9)
    by_owner, kept = weakref.WeakKeyDictionary(), []
    by_owner[Cycle(0)] = Cycle(20_000)
    def call():
        time.sleep(0.005)
        if {is_leaky}:
            kept.append(os.urandom(50_000))
    report = leakwatch.check_callable(call, seconds=0.5, raise_on_leak=False)
    assert report.verdict == {"leak" if is_leaky else "stable"!r}, report
    """)


def test_what_is_capped_or_only_waits_for_the_collector_passes(tmp_path):
    recent = deque(maxlen=10**6)

    def make_cycle():
        cycle = [os.urandom(100_000)]
        cycle.append(cycle)

    assert check_callable(lambda: recent.append(os.urandom(5000)), seconds=1).verdict == "bounded"
    assert check_callable(make_cycle, seconds=1).verdict == "stable"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("is_kept", [False, True])
def test_names_that_only_the_interpreters_cache_keeps_are_no_leak(is_kept):
    run(f"""
    import itertools, time, leakwatch
    classes, names = itertools.cycle([type("Layer", (), dict()) for _ in range(4000)]), []
    def look_up():
        time.sleep(0.0006)
        for repeats in (16, 16):
            getattr(next(classes), name := "option" * repeats, None)
        if {is_kept}:
            names.append(name * 200)
    report = leakwatch.check_callable(look_up, seconds=0.5, raise_on_leak=False)
    assert report.verdict == {"leak" if is_kept else "stable"!r}, report
    """)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["CartPole-v1"], 0), ([f"{__name__}:Env", "leaks_in=step", "--kwargs", '{"size": 9000}'], 1)],
)
def test_the_command(arguments, status):
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "LEAKWATCH_LOG_DIR": "logs"}
    result = command(
        "-m", "leakwatch", "check-env", "--json", "--seconds=0.5", *arguments, env=variables
    )
    assert result.returncode == status, result.stderr
    assert "checking step" in result.stderr
    report = json.loads(result.stdout)
    assert report == json.loads(Path("logs/report.json").read_text())
    assert [each["per_step"] for each in report["findings"]] == [
        pytest.approx(9000, rel=0.25)
    ] * status


def test_an_unknown_env_gets_one_line():
    result = command("-m", "leakwatch", "check-env", "Nowhere-v0")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "`Nowhere` doesn't exist" in result.stderr


class Transition:
    def __init__(self, env):
        self.observation, self.rewards, self.env = np.ones(51_200, np.uint8), [os.urandom(67)], env
        self.on_done = self.__init__  # a cycle


def by_type(call):
    report = check_callable(call, seconds=0.5, raise_on_leak=False)
    return report, {each.type: each for finding in report.findings for each in finding.types}


@pytest.mark.parametrize("is_leaky", [True, False])
def test_what_each_call_adds_is_counted_by_type_without_what_entries_share(is_leaky):
    env = SimpleNamespace(history=[], level=[os.urandom(100) for _ in range(50_000)])

    def step():
        env.history += [Transition(env), Transition(env)] if is_leaky else []

    report, types = by_type(step)
    if not is_leaky:
        assert (report.verdict, types) == ("stable", {})
        return
    assert next(iter(types)) == "ndarray"
    assert [types[name].objects for name in ("ndarray", "Transition", "list", "bytes")] == [2] * 4
    assert types["ndarray"].bytes == pytest.approx(102_400, rel=0.01)
    assert types["bytes"].bytes == 200
    assert (types["bytes"].inside[0], types["bytes"].inside[-1]) == ("Transition", "list")
    assert "by type  ndarray: 2 per call, 100 KiB" in str(report)
    assert Report.from_dict(report.to_dict()).findings == report.findings


def test_the_entries_of_other_containers_are_counted_too():
    keyed, waiting, numbers = {}, queue.Queue(), itertools.count()
    cached = functools.cache(lambda number: os.urandom(30_000))
    for call in (
        lambda: keyed.setdefault(next(numbers), os.urandom(30_000)),
        lambda: waiting.put(os.urandom(30_000)),
        lambda: cached(next(numbers)),
    ):
        grown = by_type(call)[1]["bytes"]
        assert (grown.objects, grown.bytes) == (1, sys.getsizeof(bytes(30_000)))
        keyed.clear(), waiting.queue.clear()


def test_an_entry_that_is_too_large_to_walk_gives_no_figures():
    kept = []
    report, types = by_type(lambda: kept.append([[None] * 2 * MOST_OBJECTS_IN_ENTRY]))
    assert (report.verdict, types) == ("leak", {})


def test_sizing_and_drawing_run_none_of_the_users_code_and_show_no_value():
    called, kept = [], []

    def hook(name):
        return lambda *_: called.append(name)

    names = ("__repr__", "__sizeof__", "__len__", "__iter__", "__reversed__", "__getattr__")
    hooks = {name: hook(name) for name in names}
    watching = type("Watching", (type,), {name: hook(name) for name in ("__eq__", "__repr__")})
    classes = [type(name, (), {name: each}) for name, each in hooks.items()]
    classes += [type("Disguised", (), {"__class__": property(hook("__class__"))})]
    main = threading.get_ident()
    on_other_thread = {
        "__init__": lambda _: None if threading.get_ident() == main else called.append("__init__")
    }
    classes += [type("PerThread", (threading.local,), on_other_thread)]
    classes += [watching("Watched", (), {}), type("Table", (dict,), hooks)]

    def keep():
        made = [each() for each in classes]
        proxies = [*map(weakref.proxy, made), MappingProxyType(made[-1])]
        kept.append((made, proxies, {"password": f"hunter{1 + 1}" * 9000}))

    report, types = by_type(keep)
    page = report._repr_html_()
    assert "str" in types, report.to_json()
    assert called == []
    assert "hunter2" not in report.to_json() + page + "".join(pictures(page))
