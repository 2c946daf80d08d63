"""A telling subset of `make bench ARGS=accuracy`: real leaks in real frameworks, each with its twin."""

import pytest

from benchmarks.out_of_memory.cases import CASES as OUT_OF_MEMORY
from tests.programs import assert_explained, assert_right, name_of, with_twins

CHOSEN = with_twins(
    "sb3_training PPO MlpPolicy ring",
    "sb3_workers fork ctypes", "one_file spawn", "loader_cache fork", "copy_on_write",
    "keras_fit tensorflow", "keras_trials jax", "lightning_fit", "transformers_train",
    "data_parallel torchrun", "loss_total", "cycles", "jax_history", "graph_cycles",
    "numba_list", "numba_errors",
)  # fmt: skip


@pytest.mark.parametrize("case", CHOSEN, ids=name_of)
def test_the_answer_is_right(case, tmp_path):
    assert_right(case, tmp_path)


@pytest.mark.parametrize("is_twin", [False, True])
@pytest.mark.parametrize("name", ["too_large_torch", "shared_memory"])
def test_torch_runs_out(name, is_twin, tmp_path):
    assert_explained(OUT_OF_MEMORY[name].fixed() if is_twin else OUT_OF_MEMORY[name], tmp_path)
