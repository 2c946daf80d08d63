"""`@pytest.mark.leakwatch` sees a GPU's leaks and peaks."""

import re

from benchmarks.gpu.runs import simulated
from tests.marked_suites import run_suite

pytest_plugins = ["pytester"]


def test_leaks_and_peaks_on_a_device(pytester, monkeypatch):
    for name, value in simulated(1).items():
        monkeypatch.setenv(name, value)
    suite = run_suite(
        pytester,
        """
        import torch
        pytestmark = pytest.mark.leakwatch(peak="50MiB", seconds=0.4)
        def tensor(size): return torch.empty(size, dtype=torch.uint8, device="cuda")

        def test_starts_the_driver(): tensor(300 * MIB)

        @both_ways
        def test_kept(leaks): KEPT.extend([tensor(4096)] * leaks)

        @pytest.fixture
        def weights(): return tensor(200 * MIB)
        def test_lower_than_before(weights): tensor(100 * MIB), torch.cuda.reset_peak_memory_stats()
        def test_within_the_limit(weights): tensor(20 * MIB)
        """,
    )
    peaks = {"test_starts_the_driver": 300, "test_lower_than_before": 100}
    assert suite.unusual() == dict.fromkeys(peaks, "peak")
    for name, size in peaks.items():
        assert re.search(
            rf"{size} MiB on cuda:0 .*\n  {size} MiB +test_inner.py:10", suite.texts[name]
        )
    leak = suite.texts["test_kept[leaks]"]
    assert "4 KiB per call on cuda:0" in leak and "test_inner.KEPT" in leak
