import contextlib
import os
import sys
import types

import pytest

from leakwatch.run.session import Session
from leakwatch.support import clock
from leakwatch.support.boundary import RAISE_VARIABLE

# How much faster leakwatch's clock runs in a test that is marked `fast_clock`.
FAST_CLOCK_SPEED = 4
# The files with the longest tests.
LONGEST = (
    "out_of_memory", "leaks", "sampler", "ray", "rllib", "install", "docs", "guides", "trackers", "scenarios",
)  # fmt: skip

with contextlib.suppress(ImportError):  # `make check-real-gpu` does without it
    from hypothesis import Phase, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=30,
        database=None,
        phases=[Phase.generate],
    )
    settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["RLLIB_TEST_NO_TF_IMPORT"] = "1"  # saves ten seconds in each of Ray's processes
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["RLLIB_TEST_NO_JAX_IMPORT"] = "1"
# And in each of pytest's: with this module, TensorBoard does not import TensorFlow.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")


def pytest_collection_modifyitems(items):
    """Spreads the frameworks' tests, which keep a core busy, evenly among the core's, which mostly wait.

    The longest go first, so that no worker is left alone with one of them at the end.
    """
    core = [item for item in items if item.path.parent.name == "core"]
    others = [item for item in items if item.path.parent.name != "core"]
    turns = {f"test_{name}": turn for turn, name in enumerate(LONGEST)}
    for part in (core, others):
        part.sort(key=lambda item: turns.get(item.path.stem, len(turns)))
    places = {item: at / len(part) for part in (core, others) for at, item in enumerate(part)}
    items.sort(key=places.get)


@pytest.fixture(autouse=True)
def clean_slate(request, monkeypatch, tmp_path):
    """A fault of ours fails the test, and nothing is written into the checkout."""
    marker = request.node.get_closest_marker("fast_clock")
    clock.set_speed(marker.kwargs.get("speed", FAST_CLOCK_SPEED) if marker else 1)
    for name in [name for name in os.environ if name.startswith("LEAKWATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(RAISE_VARIABLE, "1")
    monkeypatch.chdir(tmp_path)
    yield
    if Session.latest:  # or the next test's watch would go on from this one's
        Session.latest.end()
