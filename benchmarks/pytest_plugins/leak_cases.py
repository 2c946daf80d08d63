"""Tests that both plugins judge. One with `leaks` runs both ways, and leaks at its marked line.

The others are healthy. A test that uses up its fixture is marked `once`, since it cannot be looped.
"""

import ctypes
import functools
import gc
import itertools
import json
import logging
import os
import re
import threading
import time
import warnings
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import matplotlib.pyplot as plt
import msgspec
import numpy as np
import pandas as pd
import pytest
import ujson
from multidict import CIMultiDict
from scipy import linalg
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import LinearSVC, LinearSVR

both_ways = pytest.mark.parametrize("leaks", [True, False], ids=["leaks", "twin"])
NUMBERS, RANDOM = itertools.count(), np.random.default_rng(0)
HISTORY, REWARDS, CALLBACKS, RESULTS, FILES = [], [], [], {}, []
LIBC = ctypes.CDLL(None)
LIBC.malloc.restype, LIBC.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


@both_ways
def test_arrays_in_a_list(leaks):
    frame = np.ones((84, 84, 3), np.float32)  # leaks
    HISTORY.extend([frame] * leaks)


@both_ways
def test_small_records(leaks):
    record = {"step": next(NUMBERS), "note": os.urandom(200).hex()}  # leaks
    RESULTS[record["step"] if leaks else 0] = record


@both_ways
def test_floats(leaks):
    rewards = [float(step) + 0.5 for step in range(50)]  # leaks
    REWARDS.extend(rewards * leaks)


@both_ways
def test_a_view_keeps_its_array(leaks):
    episode = np.ones(100_000)  # leaks
    RESULTS["last" if not leaks else next(NUMBERS)] = episode[-1:]


@both_ways
def test_a_callback_keeps_its_owner(leaks):
    weights = np.ones(20_000)  # leaks
    CALLBACKS.append(callback := lambda: weights.sum())
    if not leaks:
        CALLBACKS.remove(callback)


class Model:
    def __init__(self):
        self.weights = np.ones(10_000)  # leaks: test_a_cached_method

    @functools.cache  # noqa: B019
    def cached_norm(self):
        return self.norm()

    def norm(self):
        return float(self.weights.sum())


@both_ways
def test_a_cached_method(leaks):
    assert (Model().cached_norm() if leaks else Model().norm()) > 0


@pytest.fixture(scope="module")
def server():
    return {"sessions": []}


@both_ways
def test_into_a_module_fixture(leaks, server):
    server["sessions"].append(bytearray(30_000))  # leaks
    if not leaks:
        server["sessions"].pop()


@both_ways
def test_malloc(leaks):
    block = LIBC.malloc(40_000)  # leaks
    ctypes.memset(block, 1, 40_000)
    if not leaks:
        LIBC.free(block)


@both_ways
def test_figures(leaks):
    figure = plt.figure()  # leaks
    if not leaks:
        plt.close(figure)


@both_ways
def test_under_much_garbage(leaks):
    cycle = [np.ones(500_000)]
    cycle.append(cycle)
    kept = os.urandom(20_000)  # leaks
    RESULTS[next(NUMBERS) if leaks else "kept"] = kept


@both_ways
def test_every_tenth_call(leaks):
    checkpoint = np.ones(50_000)  # leaks
    if (number := next(NUMBERS)) % 10 == 0:
        RESULTS[number if leaks else "checkpoint"] = checkpoint


@both_ways
def test_slow(leaks):
    time.sleep(0.3)
    RESULTS[next(NUMBERS) if leaks else "slow"] = np.ones(100_000)  # leaks


@both_ways
def test_files(leaks):
    file = open(os.devnull, "rb")  # noqa: SIM115  # leaks
    FILES.append(file) if leaks else file.close()


@both_ways
def test_threads(leaks):
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait, daemon=True)
    thread.start()  # leaks
    if not leaks:
        stop.set()
        thread.join()


# Real leaks, in the releases that requirements-pytest-memray.txt pins. benchmarks/wild has their links.


@both_ways
def test_multidict_items(leaks):
    fields = {f"X-Field-{number}": "value" for number in range(20)}
    assert list((CIMultiDict if leaks else dict)(fields).items())  # leaks


@both_ways
def test_ujson_default(leaks):
    text = "réponse " if leaks else "answer "
    assert ujson.dumps({"dialogue": object()}, default=lambda _: text * 500)  # leaks


@both_ways
def test_scipy_sqrtm(leaks):
    matrix = np.cov(RANDOM.normal(size=(48, 200)))
    assert (linalg.sqrtm if leaks else linalg.inv)(matrix).any()  # leaks


@both_ways
def test_sklearn_linear_svr(leaks):
    features = RANDOM.normal(size=(1000, 8))
    probe = (LinearSVR if leaks else LinearSVC)(max_iter=5)
    probe.fit(features, (features[:, 0] > 0) * 1.0)  # leaks


class Detection(msgspec.Struct, array_like=True):
    box: list[float]


@both_ways
def test_msgspec_to_builtins(leaks):
    found = [Detection(RANDOM.random(4).tolist()) for _ in range(20)]  # leaks
    assert (msgspec.to_builtins if leaks else msgspec.json.encode)(found)  # leaks


# Healthy tests that keep something.


@functools.cache
def vocabulary():
    return np.ones(2_000_000)


def test_a_table_loaded_once():
    assert vocabulary().any()


def test_a_lazy_import():
    import scipy.signal

    assert scipy.signal.convolve([1, 2], [3]).any()


@functools.lru_cache(maxsize=32)
def embedding(number):
    return np.ones(20_000)


def test_a_small_lru_cache():
    assert embedding(next(NUMBERS)).any()


REPLAY, RECENT = deque(maxlen=50_000), OrderedDict()


def test_a_ring_that_is_still_filling():
    REPLAY.append(np.ones(2_000))


def test_a_cache_that_evicts_by_hand():
    RECENT[next(NUMBERS)] = np.ones(10_000)
    if len(RECENT) > 40:
        RECENT.popitem(last=False)


def test_new_patterns():
    assert re.compile(f"step {next(NUMBERS)}: (a|b)+")


def test_cycles():
    cycle = [np.ones(100_000)]
    cycle.append(cycle)


def test_cycles_that_it_collects():
    test_cycles()
    gc.collect(1)


def test_logs():
    for step in range(50):
        logging.getLogger("training").warning("step %d: %s", step, "loss " * 20)


def test_warns():
    for step in range(20):
        warnings.warn(f"step {step} is deprecated", DeprecationWarning, stacklevel=1)


def test_prints(capsys):
    print("progress " * 5000)
    assert capsys.readouterr().out


def test_mocks():
    with mock.patch("json.dumps") as dumps:
        json.dumps(np.ones(10_000))
    assert dumps.called


def test_monkeypatch(monkeypatch):
    monkeypatch.setattr(json, "table", np.ones(50_000), raising=False)


def test_tmp_path(tmp_path):
    np.save(tmp_path / "weights.npy", np.ones(10_000))


@pytest.fixture
def buffer():
    return []


def test_fills_its_own_fixture(buffer):
    buffer.append(np.ones(50_000))


@pytest.fixture
def jobs():
    return deque(range(3))


@pytest.mark.once
def test_uses_up_its_fixture(jobs):
    assert [jobs.popleft() for _ in range(3)] == [0, 1, 2]


def test_a_thread_pool():
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(abs, range(8))) == 28


def test_pandas():
    frame = pd.DataFrame({"key": RANDOM.integers(0, 10, 1000), "value": RANDOM.random(1000)})
    means = frame.groupby("key", as_index=False).mean()
    assert len(frame.merge(means, on="key")) == 1000


def test_a_forest():
    features = RANDOM.normal(size=(100, 4))
    assert RandomForestClassifier(5).fit(features, features[:, 0] > 0).score(features, [True] * 100)
