"""Plain `multiprocessing`. The variant is a start method, and `early` to start before the watch."""

import multiprocessing

from loop import FIXED, KIB, options, paced, watched


def work(is_leaky):
    results = []
    for step in paced(8 * KIB):
        results.append(b"x" * (8 * KIB + step % 2))  # leaks
        if not is_leaky:
            results.clear()


if __name__ == "__main__":
    context = multiprocessing.get_context(options.variant[0])
    workers = [
        context.Process(target=work, args=(name == "b" and not FIXED,), name=name, daemon=True)
        for name in "ab"
    ]
    if "early" in options.variant:
        while workers:
            workers.pop().start()
    for _ in watched(8 * KIB):
        while workers:
            workers.pop().start()
