"""The programs' loop, and the one place where the tool under test is attached.

By hand: `python PROGRAM --seconds 60 [--fixed] [--advised BRANCH] [--tool leakwatch]`.
"""

import argparse
import contextlib
import importlib
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Enough to reach the program's own line from deep inside a framework.
TRACEMALLOC_FRAMES = 100


@contextlib.contextmanager
def _nothing():
    yield lambda: None


@contextlib.contextmanager
def _leakwatch():
    from leakwatch import LeakWatch

    with LeakWatch() as watch:
        yield watch.step


@contextlib.contextmanager
def _tracemalloc():
    import tracemalloc

    tracemalloc.start(TRACEMALLOC_FRAMES)
    yield lambda: None
    snapshot = tracemalloc.take_snapshot()
    tracemalloc.stop()
    growths = [
        (each.size, [(frame.filename, frame.lineno) for frame in reversed(each.traceback)])
        for each in snapshot.statistics("traceback")
    ]
    _options.capture.write_text(json.dumps(growths))


@contextlib.contextmanager
def _memray():
    import memray

    aggregated = memray.FileFormat.AGGREGATED_ALLOCATIONS
    tracker = memray.Tracker(_options.capture, native_traces=True, file_format=aggregated)
    # memray leaves out the frames above the call that starts it, so another thread does that.
    with ThreadPoolExecutor(1) as starter:
        starter.submit(tracker.__enter__).result()
        yield lambda: None
        starter.submit(tracker.__exit__, None, None, None).result()


_TOOLS = {"none": _nothing, "leakwatch": _leakwatch, "tracemalloc": _tracemalloc, "memray": _memray}

_parser = argparse.ArgumentParser()
_parser.add_argument("--seconds", type=float, default=60)
_parser.add_argument("--fixed", action="store_true", help="apply the workaround, if there is one")
_parser.add_argument("--advised", help="the branch that does what leakwatch advises")
_parser.add_argument("--tool", choices=_TOOLS, default="none")
_parser.add_argument("--capture", type=Path, default=Path("capture"), help="for a peer's records")
_options = _parser.parse_args()

FIXED, ADVISED = _options.fixed, _options.advised


def steps(pause=0.0):
    """Step numbers until the time is up. A framework's callback may take them with `next`."""
    with _TOOLS[_options.tool]() as count_step:
        began, next_print = time.time(), 0.0
        for step in itertools.count():
            now = time.time()
            if now >= next_print:
                print(f"pace: step {step} at {now:.3f}", flush=True)
                next_print = now + 1
            if now - began >= _options.seconds:
                break
            yield step
            count_step()
            time.sleep(pause)
    print("pace: the time is up", flush=True)


def callbacks(framework):
    """For a trainer's list of callbacks. These then take the place of the watch in `steps`."""
    if _options.tool != "leakwatch":
        return []
    _options.tool = "none"
    return [importlib.import_module(f"leakwatch.{framework}").LeakWatchCallback()]
