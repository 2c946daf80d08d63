"""Runs one suite in this process, and writes a line for each test as it ends.

usage: python -m benchmarks.harmless.program WAY KIND NAME ROUNDS RESULTS
"""

import faulthandler
import json
import os
import sys

from benchmarks.harmless.runners import KINDS

BARE = "bare"
# A `LeakWatch` that starts before the suite's code is imported, or after; or `leakwatch run`.
WATCH_FIRST, IMPORT_FIRST, COMMAND = "watch-first", "import-first", "leakwatch-run"
COPIES, EXTENSION = "copies of the heap", "the extension"


def main(way, kind, name, rounds, results):
    pid = os.getpid()

    def record(test, outcome, detail):
        if os.getpid() == pid:  # the child of a test that forks may return here
            with open(results, "a") as file:  # some tests close every descriptor
                print(json.dumps([test, outcome, detail]), file=file)

    faulthandler.enable()
    suite = KINDS[kind](name, record) if way in (BARE, IMPORT_FIRST) else None
    if way == BARE:
        suite.run(int(rounds))
        return
    from benchmarks.harmless.forced import forced_watch

    with forced_watch(is_running=way == COMMAND) as counts:
        record(EXTENSION, counts.extension, "")
        (suite or KINDS[kind](name, record)).run(int(rounds))
    record(COPIES, counts.copies, "")
    for fault in counts.faults[:1]:
        record("the watch", "failed", fault)


if __name__ == "__main__":
    main(*sys.argv[1:])
