"""What these scripts share: their command line, a GPU of 2 GiB, and steps at a set pace.

Each leaks at the line marked `# leaks`, or runs out at the one marked `# takes the memory`. That is
the line that allocates, and not the one that keeps. With `--fixed` it is the same program, mended.
"""

import argparse
import time

import torch

DEVICE_BYTES = 2 * 1024**3
STEP_SECONDS = 0.1

_parser = argparse.ArgumentParser()
_parser.add_argument("variant", nargs="*")
_parser.add_argument("--fixed", action="store_true", help="run the healthy twin")
_parser.add_argument("--seconds", type=float, default=25.0, help="how long an open-ended run lasts")
_options = _parser.parse_args()
VARIANTS, FIXED, SECONDS = _options.variant, _options.fixed, _options.seconds
_ends = None


def gpu(index=0):
    """The device, capped so that these scripts run out at the same point on any card."""
    total = torch.cuda.get_device_properties(index).total_memory
    if total > DEVICE_BYTES:
        torch.cuda.set_per_process_memory_fraction(DEVICE_BYTES / total, index)
    return torch.device("cuda", index)


def goes_on(pause=STEP_SECONDS):
    """Waits as if for the GPU. False once `--seconds` have passed since the first call."""
    global _ends
    _ends = _ends or time.monotonic() + SECONDS
    time.sleep(pause)
    return time.monotonic() < _ends


def paced(items):
    for item in items:
        yield item
        time.sleep(STEP_SECONDS)
