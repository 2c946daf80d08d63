"""What the scenarios share: their command line, and a watched loop with a set pace.

Each scenario leaks at the line marked `# leaks`. With `--fixed` it is the same program, mended.
"""

import argparse
import random
import time

from leakwatch import LeakWatch
from leakwatch.support.clock import monotonic, real_seconds

KIB, MIB = 1024, 1024**2

_parser = argparse.ArgumentParser()
_parser.add_argument("variant", nargs="*")
_parser.add_argument("--fixed", action="store_true", help="run the healthy twin")
_parser.add_argument("--rate", type=float, default=1.0, help="MiB a second, where it can be set")
_parser.add_argument("--seconds", type=float, default=30.0)
_parser.add_argument("--seed", type=int, default=0)
options = _parser.parse_args()
FIXED = options.fixed
_ends = None


def sleep(seconds):
    """By leakwatch's clock, which the tests run faster."""
    time.sleep(real_seconds(seconds))


def time_is_up():
    """Whether `--seconds` have passed since this was first asked."""
    global _ends
    _ends = _ends or monotonic() + options.seconds
    return monotonic() > _ends


def paced(bytes_per_step):
    """Counts steps, unevenly, at the pace that makes `bytes_per_step` add up to `--rate`."""
    gap, jitter = bytes_per_step / (options.rate * MIB), random.Random(options.seed)
    began, step = monotonic(), 0
    print("the loop begins", flush=True)
    while not time_is_up():
        yield step
        step += 1
        sleep(max(0.0, began + (step + jitter.uniform(-0.1, 0.1)) * gap - monotonic()))


def watched(bytes_per_step):
    with LeakWatch() as watch:
        for step in paced(bytes_per_step):
            yield step
            watch.step()
