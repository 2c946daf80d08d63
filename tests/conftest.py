import os

import pytest
from hypothesis import Phase, settings

from leakwatch.boundary import RAISE_VARIABLE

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


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path):
    """A fault of ours fails the test, and nothing is written into the checkout."""
    for name in [name for name in os.environ if name.startswith("LEAKWATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(RAISE_VARIABLE, "1")
    monkeypatch.chdir(tmp_path)
