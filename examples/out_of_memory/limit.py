"""What these scripts share: their command line, their limit, and steps at a set pace.

Each asks for more than its limit at the line marked `# takes the memory`. With `--fixed` it comes
near the limit and lives. The limit is `ulimit -v`, or else `LEAKWATCH_MEMORY_LIMIT`, or else 1 GiB.
Nothing here enforces the latter two: `python -m benchmarks out-of-memory` does the killing.
"""

import argparse
import resource
import time

import numpy as np
import psutil

from leakwatch.settings import Settings

KIB, MIB, GIB = 1024, 1024**2, 1024**3
NEAR = 0.88

_parser = argparse.ArgumentParser()
_parser.add_argument("variant", nargs="?")
_parser.add_argument("--fixed", action="store_true", help="come near the limit, and live")
_options = _parser.parse_args()
VARIANT, FIXED = _options.variant, _options.fixed

_ADDRESS_SPACE = max(resource.getrlimit(resource.RLIMIT_AS)[0], 0)
LIMIT = _ADDRESS_SPACE or Settings.read({}).memory_limit or GIB


def room(share):
    """The bytes that would bring this run to that share of its limit."""
    main = psutil.Process()
    if _ADDRESS_SPACE:
        return int(share * LIMIT) - main.memory_info().vms
    children = 0
    for child in main.children():
        try:
            children += child.memory_full_info().uss
        except psutil.Error:  # it has just ended
            continue
    return int(share * LIMIT) - main.memory_info().rss - children


def wanted(share=1.2):
    """The bytes to take: too many or, with `--fixed`, nearly so."""
    return room(NEAR if FIXED else share)


def paced(count, per_second):
    """Like `range(count)`, but no faster than this."""
    began = time.monotonic()
    for number in range(count):
        yield number
        time.sleep(max(0.0, began + (number + 1) / per_second - time.monotonic()))


def train(watch, seconds):
    """Steps that keep nothing."""
    print("training", flush=True)
    for _ in paced(50 * seconds, per_second=50):
        np.ones((64, 64)).sum()
        watch.step()
        if watch.should_stop:
            raise SystemExit("stopped early")
