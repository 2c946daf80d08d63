"""Kills a watched run at a random moment, and opens the files that it leaves."""

import random
import tempfile
import time
from pathlib import Path

from benchmarks import trial
from benchmarks.boards import board
from leakwatch.outputs.history import read_history
from leakwatch.outputs.report_file import read_report

# Writes its outputs as fast as it can, so that a kill is likely to land in a write.
BUSY_WRITER = """
import time, leakwatch.run.session
leakwatch.run.session.REPORT_SECONDS = 0.001
with leakwatch.LeakWatch() as watch:
    while True:
        watch.step()
        time.sleep(0.01)
"""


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
