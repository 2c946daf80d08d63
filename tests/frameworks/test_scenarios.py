"""A telling subset of `make bench ARGS=accuracy`: real leaks in real frameworks, each with its twin."""

import pytest

from benchmarks.out_of_memory.cases import CASES as OUT_OF_MEMORY
from tests.programs import assert_explained, assert_right, name_of, with_twins

PACED = with_twins(
    "one_file spawn", "loader_cache fork", "copy_on_write", "loss_total", "cycles", "jax_history",
    "graph_cycles", "numba_list", "numba_errors",
)  # fmt: skip
# These train as fast as they can. By a faster clock they leak more slowly, and so take more work to find.
BUSY = with_twins(
    "sb3_training PPO MlpPolicy ring", "keras_fit tensorflow", "keras_trials jax", "lightning_fit",
    "transformers_train", "data_parallel torchrun",
)  # fmt: skip
SLOW = with_twins("sb3_training DQN CnnPolicy pixels", "keras_fit torch", "tf1_ops", "hook_outputs")
TWICE_AS_FAST = pytest.mark.fast_clock(speed=2)


@pytest.mark.parametrize(
    "case",
    [
        *with_twins("sb3_workers fork ctypes"),  # its leak is slow even in real time
        *(pytest.param(case, marks=TWICE_AS_FAST) for case in BUSY),
        *(pytest.param(case, marks=[TWICE_AS_FAST, pytest.mark.slow]) for case in SLOW),
        *(pytest.param(case, marks=pytest.mark.fast_clock) for case in PACED),
    ],
    ids=name_of,
)
def test_the_answer_is_right(case, tmp_path):
    assert_right(case, tmp_path)


@pytest.mark.parametrize("is_twin", [False, True])
@pytest.mark.parametrize("name", ["too_large_torch", "shared_memory"])
def test_torch_runs_out(name, is_twin, tmp_path):
    assert_explained(OUT_OF_MEMORY[name].fixed() if is_twin else OUT_OF_MEMORY[name], tmp_path)
