"""Each test needs 160 MiB at its marked line, or 40 MiB as its twin. The limit is 100 MiB."""

import mmap
import threading

import numpy as np
import pandas as pd
import pytest

MIB = 1024**2
pytestmark = pytest.mark.parametrize("size", [160 * MIB, 40 * MIB], ids=["over", "twin"])


@pytest.fixture(scope="module", autouse=True)
def an_earlier_and_higher_peak():
    np.ones(600 * MIB, np.uint8)


def test_a_brief_array(size):
    assert np.ones(size, np.uint8)[0]  # takes


def test_brief_bytes(size):
    assert len(b"x" * size)  # takes


def test_small_objects(size):
    assert [float(number) for number in range(size // 40)]  # takes


def test_many_blocks(size):
    assert [np.ones(MIB // 16, np.uint8) for _ in range(16 * size // MIB)]  # takes


def test_a_temporary_in_a_library(size):
    frame = pd.DataFrame(np.ones((MIB // 64, 8)))
    assert len(pd.concat([frame] * (size // MIB), ignore_index=True))  # takes


def test_another_thread(size):
    thread = threading.Thread(target=lambda: np.ones(size, np.uint8))  # takes
    thread.start()
    thread.join()


def test_a_mapping(size):
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as pages:  # takes
        pages[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def test_one_batch_after_another(size):
    for _ in range(4):
        assert np.ones(size, np.uint8)[0]  # takes


@pytest.fixture
def dataset():
    return np.ones(200 * MIB, np.uint8)


def test_beside_a_large_fixture(size, dataset):
    assert dataset[:size].copy()[0]  # takes
