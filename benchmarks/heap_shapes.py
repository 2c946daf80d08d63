"""Heaps and stacks that are hard to copy. Each shape is made, calls `measure`, and gives its result."""

import sys
import threading


def at_depth(depth, measure):
    """Before Python 3.11, such a stack needs a large `ulimit -s`."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), depth + 1000))

    def descend(left):
        return descend(left - 1) if left else measure()

    return descend(depth)


def full_frames(measure):
    """Each of 300,000 frames has a list of its own."""
    sys.setrecursionlimit(10**6)

    def descend(left, own):
        return descend(left - 1, [left]) if left else measure()

    return descend(300_000, [])


def threads(measure):
    threading.stack_size(256 * 1024)
    started, never = threading.Semaphore(0), threading.Event()

    def wait():
        started.release()
        never.wait()

    for _ in range(4000):
        threading.Thread(target=at_depth, args=(100, wait), daemon=True).start()
        started.acquire()
    return measure()


def beside(make):
    return lambda measure: (make(), measure())[1]


def _chain():
    head = None
    for _ in range(10_000_000):
        head = [head]
    return head


def _generators():
    def waiting(own):
        yield

    made = [waiting([]) for _ in range(2_000_000)]
    list(map(next, made))
    return made


def _greenlets():
    from greenlet import getcurrent, greenlet

    made = [greenlet(at_depth) for _ in range(50_000)]
    for each in made:
        each.switch(10, getcurrent().switch)
    return made


def _long_arrays():
    from array import array

    return [array("b", bytes(100_001 + number % 1000)) for number in range(20_000)]


def _in_global(make):
    def shape(measure):
        global kept
        kept = make()
        return measure()

    return shape


SHAPES = {
    "stack_100000": lambda measure: at_depth(100_000, measure),
    "stack_3000000": lambda measure: at_depth(3_000_000, measure),
    "full_frames": full_frames,
    "threads": threads,
    "list": _in_global(lambda: [[] for _ in range(30_000_000)]),
    "dict": _in_global(lambda: {number: [] for number in range(10_000_000)}),
    "set": _in_global(lambda: set(map(str, range(10_000_000)))),
    "chain": _in_global(_chain),
    "long_arrays": _in_global(_long_arrays),
    "types": _in_global(lambda: [type(f"Made{number}", (), {})() for number in range(60_000)]),
    "generators": _in_global(_generators),
    "greenlets": _in_global(_greenlets),
    # A look must ask the collector whether what is on a frame's value stack is still there.
    "unfinished_result": beside(lambda: [[] for _ in range(30_000_000)]),
}
