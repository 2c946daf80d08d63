"""Runs the mixed program, bare or watched, and counts what went wrong."""

import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import trial
from benchmarks.stress import events, hangs, locked_library
from benchmarks.stress.builds import ROOT
from leakwatch.support.boundary import RAISE_VARIABLE

BARE = ("threads", "greenlets", "dlopen", "lock")
WATCHED = (*BARE, "watches", "sampler")
# Far longer than any one fork, signal or start of a watch takes on a busy machine.
HANG_SECONDS = 60

HUNG_FORK, OTHER_HANG, CRASH = "hung fork", "other hang", "crash"
HARMS = (HUNG_FORK, OTHER_HANG, CRASH, events.SIGNAL_LOST, events.MASK_CHANGED)


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    harms: list[str] = field(default_factory=list)  # each one in words

    @property
    def forks(self):
        return self.counts[events.FORK_ENDED]

    @property
    def signals(self):
        return self.counts[events.SIGNAL_CAUGHT] + self.counts[events.SIGNAL_LOST]

    def add(self, event, detail=""):
        self.counts[event] += 1
        if event in HARMS:
            self.harms.append(f"{event}: {detail}")

    def __str__(self):
        counts = self.counts
        return (
            f"{self.forks:,} forks ({counts[HUNG_FORK]} hung), "
            f"{self.signals:,} signals ({counts[events.SIGNAL_IN_LEAKWATCH]:,} inside leakwatch, "
            f"{counts[events.SIGNAL_LOST]} lost), {counts[CRASH]} crashes, "
            f"{counts[OTHER_HANG]} other hangs, {counts[events.MASK_CHANGED]} changed signal masks; "
            f"Python dropped {counts[events.SIGNAL_DROPPED_BY_PYTHON]:,} more signals"
        )


def run(seed, forks, signals, ingredients, hang_seconds=HANG_SECONDS, **environment):
    # As for a user, a fault in the watch is not raised.
    environment = {"PYTHONPATH": str(ROOT), RAISE_VARIABLE: "", **environment}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        locked_library.build(folder)
        (folder / events.FILE_NAME).touch()
        command = ["-m", "benchmarks.stress.mixed_program", folder, seed, forks, signals]
        with trial.running([*command, *ingredients], folder / "logs", name, **environment) as it:
            end = hangs.wait_for_end(it, folder / events.FILE_NAME, hang_seconds)
        output = (folder / "logs" / "output").read_text(errors="replace")[-12_000:]
        return _count(events.read(folder), end, output)


def _count(happened, end, output):
    tally, forks_under_way = Tally(), 0
    for event, detail in happened:
        forks_under_way += (event == events.FORK_BEGAN) - (event == events.FORK_ENDED)
        if event == events.CHILD_FAILED:
            tally.add(CRASH, f"a child ended with {detail}\n{output}")
        elif event != events.FORK_ENDED or detail:  # unless a signal came before the fork
            tally.add(event, detail)
    if end == hangs.HUNG:
        tally.add(HUNG_FORK if forks_under_way else OTHER_HANG, f"\n{output}")
    elif end != "status 0":
        tally.add(CRASH, f"{end}\n{output}")
    return tally
