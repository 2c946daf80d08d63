"""Sends to runs that have ended, from a short-lived process.

A client takes seconds to import, may retry for minutes, print, or ask for a password, and cannot be
used in a forked worker. A process of its own can be silenced and ended.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from leakwatch import startup
from leakwatch.model.codec import from_plain, to_plain
from leakwatch.support.extras import install_command
from leakwatch.support.masking.errors import reason_of
from leakwatch.trackers.client import Address, Diagnosis, client_for

# The clients give up sooner. This leaves time to import them from a slow disk.
LONGEST_SECONDS = 60
_FAILURE = "failure.txt"


def send_from_new_process(tracker: str, batch: Sequence[tuple[Address, Diagnosis]]) -> str | None:
    """Returns why it failed, if it did."""
    environment = startup.without_variables(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))
    with tempfile.TemporaryDirectory(prefix="leakwatch-", ignore_cleanup_errors=True) as folder:
        try:
            status = subprocess.run(
                [sys.executable, "-m", __name__, tracker],
                input=json.dumps(to_plain(batch)).encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                env=environment,
                timeout=LONGEST_SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            return f"there was no answer in {LONGEST_SECONDS} s"
        if (failure := Path(folder, _FAILURE)).exists():
            return failure.read_text(errors="replace")
        return f"the process that sends it ended with status {status}" if status else None


def _main(tracker: str) -> None:
    client = client_for(tracker)
    for address, diagnosis in json.load(sys.stdin):
        try:
            client.send_to_ended(from_plain(Address, address), from_plain(Diagnosis, diagnosis))
        except Exception as error:  # noqa: BLE001 - the other runs may still be reached
            is_missing = isinstance(error, ModuleNotFoundError) and error.name == tracker
            why = f"{error}. {install_command(tracker)}" if is_missing else reason_of(error)
            Path(_FAILURE).write_text(why, errors="replace")


if __name__ == "__main__":
    _main(sys.argv[1])
