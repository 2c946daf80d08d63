"""The long forms of the tests of doing no harm."""

import argparse
import ctypes.util
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks import trial
from benchmarks.boards import board
from leakwatch.outputs.history import read_history
from leakwatch.outputs.report_file import read_report

ROOT = Path(__file__).parent.parent
SETTINGS = ("plain", "sanitizers", "jemalloc", "tcmalloc", "tracemalloc", "coverage", "cprofile")
PRELOADS = {"jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal"}
# Writes its outputs as fast as it can, so that a kill is likely to land in a write.
BUSY_WRITER = """
import time, leakwatch.runtime.session
leakwatch.runtime.session.REPORT_SECONDS = 0.001
with leakwatch.LeakWatch() as watch:
    while True:
        watch.step()
        time.sleep(0.01)
"""


def churn(setting, cycles):
    """Returns the finished process, or None if the setting's library is not installed."""
    with tempfile.TemporaryDirectory() as folder:
        variables, launcher, root = {}, [], ROOT
        if setting in PRELOADS:
            variables["LD_PRELOAD"] = ctypes.util.find_library(PRELOADS[setting])
            if not variables["LD_PRELOAD"]:
                return None
        elif setting == "coverage":
            launcher = ["-m", "coverage", "run", f"--data-file={folder}/data"]
        elif setting == "sanitizers":
            root, variables = Path(folder), _build_sanitized(Path(folder))
        return subprocess.run(
            [sys.executable, *launcher, "-m", "benchmarks.churn", str(cycles), setting],
            env={**os.environ, **variables},
            cwd=root,
            capture_output=True,
            text=True,
            timeout=1500 + cycles,
        )


def _build_sanitized(folder):
    from examples.scenarios import simulator  # noqa: F401 - compiled before the copy

    for name in ("leakwatch", "benchmarks", "examples"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("_native*", "_graph*")
        )
    flags = [
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        "-O1",
        "-g",
        "-fexceptions",
        "-DNDEBUG",
    ]
    flags += ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    for output, sources in (
        ("probes/_native.so", "native/*.c"),
        ("analysis/heap/_graph.so", "*.c"),
    ):
        path = folder / "leakwatch" / output
        subprocess.run(["cc", *flags, "-o", path, *path.parent.glob(sources)], check=True)
    runtimes = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=16",
    }


def kill_at_random(seed):
    """Kills a watched run at a random moment, and returns how many records it left."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with trial.running(["-c", BUSY_WRITER], folder) as process:
            while process.poll() is None and not any(folder.glob("events.*")):
                time.sleep(0.01)
            time.sleep(random.Random(seed).uniform(0.05, 0.5))
        assert read_report(folder).state == "running"
        return min(len(list(read_history(folder))), len(board(folder).Scalars("leakwatch/rss")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=100)
    options, has_failed = parser.parse_args(), False
    for setting in SETTINGS:
        result = churn(setting, options.cycles)
        has_failed |= bool(result and result.returncode)
        outcome = (
            "not installed"
            if result is None
            else f"status {result.returncode}, {result.stdout}{result.stderr}"
        )
        print(f"{setting}: {outcome.strip()}", flush=True)
    opened = sum(kill_at_random(seed) > 0 for seed in range(options.kills))
    print(f"report, history and events opened after {opened} of {options.kills} kills")
    raise SystemExit(has_failed or opened < options.kills)


if __name__ == "__main__":
    main()
