import os

import pytest

from tests.programs import QUICK_IMPORTS


@pytest.fixture(autouse=True)
def quick_imports(monkeypatch):
    """Every program here imports torch, including those that the benchmarks' code starts."""
    monkeypatch.setenv("PYTHONPATH", QUICK_IMPORTS, prepend=os.pathsep)
