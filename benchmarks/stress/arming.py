"""Runs benchmarks/churn.py, which arms the sampler again and again, beside other tools."""

import ctypes.util
import os
import subprocess
import sys
import tempfile

from benchmarks.stress import builds

SETTINGS = ("plain", "sanitizers", "jemalloc", "tcmalloc", "tracemalloc", "coverage", "cprofile")
PRELOADS = {"jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal"}


def churn(setting, cycles):
    """Returns the finished process, or None if the setting's library is not installed."""
    with tempfile.TemporaryDirectory() as folder:
        variables, launcher = {"PYTHONPATH": str(builds.ROOT)}, []
        if setting in PRELOADS:
            variables["LD_PRELOAD"] = ctypes.util.find_library(PRELOADS[setting])
            if not variables["LD_PRELOAD"]:
                return None
        elif setting == "coverage":
            launcher = ["-m", "coverage", "run"]
        elif setting == builds.SANITIZERS:
            from examples.scenarios import simulator  # noqa: F401 - compiled with no sanitizer loaded

            variables = builds.build(setting, folder)
        return subprocess.run(
            [sys.executable, *launcher, "-m", "benchmarks.churn", str(cycles), setting],
            env={**os.environ, **variables},
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=1500 + cycles,
        )
