"""What the mixed program writes down as it goes, so that it can be counted after a crash too."""

import json
import os

FILE_NAME = "events"

FORK_BEGAN, FORK_ENDED = "fork began", "fork ended"  # the second once the child has ended too
CHILD_FAILED = "child failed"
SIGNAL_CAUGHT, SIGNAL_LOST = "signal caught", "signal lost"
SIGNAL_IN_LEAKWATCH = "signal in leakwatch"  # its handler ran above a frame of ours
SIGNAL_DROPPED_BY_PYTHON = "signal dropped by Python"
MASK_CHANGED = "signal mask changed"
ROUND = "round"


class EventLog:
    def __init__(self, folder):
        self._descriptor = os.open(folder / FILE_NAME, os.O_WRONLY | os.O_APPEND)

    def add(self, event, detail=""):
        os.write(self._descriptor, f"{json.dumps([event, detail])}\n".encode())


def read(folder):
    """Pairs of an event and its detail."""
    return [json.loads(line) for line in (folder / FILE_NAME).read_text().splitlines()]
