"""Real leaks and their twins in plain programs, at default settings."""

import ctypes.util
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.catalog import CASES
from leakwatch.probes.allocators import unwrapped
from tests.core.exploring import NO_EXTENSION
from tests.programs import assert_right, name_of, start, with_twins, write

CHOSEN = with_twins(
    "episode_dict", "info_list", "text_log string", "at_evaluation", "full_ring", "endless_episode", "two_at_once",
    "wrapped_reward", "exit_handlers", "asyncio_tasks",
    "native thread", "native mmap", "native incref", "native pool", "handles threads", "handles sockets",
    "piling_workers fork", "pickler_memo", "native decref", "native cache", "kept_handles", "two_lists",
    "filling array", "filling list", "filling file", "filling shared", "fragmentation",
    "plain_workers forkserver", "plain_workers spawn", "plain_workers fork early", "simulator_binary",
)  # fmt: skip


@pytest.mark.parametrize("case", CHOSEN, ids=name_of)
@pytest.mark.fast_clock
def test_the_answer_is_right(case, tmp_path):
    assert_right(case, tmp_path)


@pytest.mark.parametrize("case", with_twins("episode_dict"), ids=name_of)
def test_the_answer_is_right_in_real_time(case, tmp_path):
    assert_right(case, tmp_path)


@pytest.mark.parametrize("case", with_twins("episode_dict"), ids=name_of)
@pytest.mark.fast_clock
def test_without_the_sampler_tracemalloc_finds_the_line(case, tmp_path):
    write(NO_EXTENSION, "sitecustomize.py")
    report = assert_right(case, tmp_path / "logs", PYTHONPATH=str(tmp_path))
    assert "sampler is not built" in report["notes"][0]


@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc_minimal"])
@pytest.mark.parametrize("case", with_twins("native new"), ids=name_of)
@pytest.mark.fast_clock
def test_under_another_allocator(case, allocator, tmp_path):
    library = ctypes.util.find_library(allocator) or pytest.skip(f"{allocator} is not installed")
    assert_right(case, tmp_path, LD_PRELOAD=library)


@pytest.mark.fast_clock
def test_ignored_growth_is_on_the_books_but_raises_no_alarm(tmp_path):
    with start(
        CASES["episode_dict"].script, "--seconds=600", LEAKWATCH_IGNORE="Maze.debug*"
    ) as run:
        report = run.until(lambda report: report["ignored"])
    assert (report["verdict"], report["findings"]) == ("stable", [])
    assert report["forecast"]["seconds"] > 0
    assert "leak in" not in run.output


@pytest.mark.skipif(sys.version_info < (3, 13), reason="mimalloc came with Python 3.13")
@pytest.mark.parametrize("case", with_twins("info_list"), ids=name_of)
@pytest.mark.fast_clock
def test_under_mimalloc(case, tmp_path):
    assert_right(case, tmp_path, PYTHONMALLOC="mimalloc")


@given(st.lists(st.integers(-(2**30), 2**31 - 1), max_size=20))
def test_the_figures_of_an_old_glibc_are_followed_past_four_gibibytes(changes):
    true = last = 0
    for change in changes:
        true = max(true + change, 0)
        last = unwrapped(true % 2**32, last)
        assert last == true
