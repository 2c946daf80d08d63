"""A telling subset of the GPU scenarios. `python -m benchmarks gpu` runs them all."""

import json
from dataclasses import replace

import pytest

from benchmarks.gpu import runs
from benchmarks.gpu.cases import CASES, TWINS

EVERY_CASE = CASES | TWINS
# Long enough for a false alarm, and shorter than in the benchmark.
HEALTHY_SECONDS = 16.0

ON_OLDEST_TORCH = [
    "kept_outputs",
    "kept_losses_fast",
    "evaluation",
    "large_optimizer_unchanged",
    "fragmentation",
    "second_device_fast",
]
OTHERS = [
    "kept_outputs-fixed",
    "kept_losses",
    "second_device",
    "kept_activations_fast",
    "evaluation-fixed",
    "gathered_logits",
    "long_batch",
    "large_batch",
    "large_model",
    "large_optimizer_unchanged-fixed",
    "fragmentation-fixed",
    "batch_size_search",
    "worker_spawn",
    "healthy_loading",
    "healthy_combined",
    "healthy_sb3",
    "healthy_lightning",
    "healthy_transformers",
]


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.oldest) for name in ON_OLDEST_TORCH), *OTHERS]
)
def test_scenario(name, tmp_path):
    case = EVERY_CASE[name]
    if lacking := runs.missing(case):
        pytest.skip(f"it needs {lacking}")
    outcome = runs.run(replace(case, seconds=min(case.seconds, HEALTHY_SECONDS)), tmp_path / "logs")
    assert outcome.wrong == [], f"{outcome.output}\n{json.dumps(outcome.report, indent=1)[:8000]}"
