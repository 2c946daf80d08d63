"""The guide to CUDA's out-of-memory error works as it is written."""

import pytest

from tests.gpu.simulated import IS_SIMULATED
from tests.guides.reader import GUIDES, follow


@pytest.mark.skipif(not IS_SIMULATED, reason="the guide is written for a device of 16 GiB")
def test_the_guide():
    follow(GUIDES / "cuda-out-of-memory.md", SIMULATED_CUDA_MIB=str(16 * 1024))
