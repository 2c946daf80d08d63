"""What a job's one report costs, by its count of ranks: the merge, and the writes to its folder."""

import logging
import random
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.made_up import leak, process_report
from benchmarks.suite import Case, Figures, Result
from leakwatch.analysis.job import with_ranks
from leakwatch.analysis.merge import merge
from leakwatch.outputs.report_file import read_report
from leakwatch.probes.ranks import Rank
from leakwatch.process.progress import Progress
from leakwatch.report import Limit, Node
from leakwatch.run.publisher import Publisher
from leakwatch.support import background
from leakwatch.support.boundary import Boundary

GIB = 1024**3
RANKS_ON_A_HOST = 8


def rank_report(rank, host=None, pid=None, findings=(), workers=0, **changes):
    """The report of a rank, as its own watch makes it. Each host has the same pids."""
    pid = pid or 100 * (1 + rank % RANKS_ON_A_HOST)
    host = host or f"host-{rank // RANKS_ON_A_HOST}"
    verdict = changes.pop("verdict", "leak" if findings else "stable")
    main = process_report(pid, "main", findings=findings, verdict=verdict)
    main = replace(main, nodes=(Node(None, Limit("machine", 64 * GIB, 4 * GIB), host=host),))
    others = [process_report(pid + 1 + n, "loader worker", index=n) for n in range(workers)]
    whole = merge(with_ranks([main, *others], rank, None))
    return replace(whole, **{"started": 1.0, "updated": time.time(), "step": 7, **changes})


def _written():
    """The bytes, and the calls that wrote them."""
    figures = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(figures["wchar"]), int(figures["syscw"])


def one_round(ranks, workers=0):
    """Every rank publishes a leak, in a random order. Then one merges them all."""
    with tempfile.TemporaryDirectory() as folder:
        publishers = [Publisher(Path(folder), Rank(n, ranks), Boundary()) for n in range(ranks)]
        for publisher in publishers:
            publisher.is_first = False
        reports = [rank_report(n, findings=[leak()], workers=workers) for n in range(ranks)]
        first, *others = random.Random(0).sample(range(ranks), ranks)
        publishers[first].publish(reports[first], Progress())  # it takes the job's folder
        before = _written()
        for rank in others:
            publishers[rank].publish(reports[rank], Progress())
        began = time.perf_counter()
        publishers[first].publish(reports[first], Progress())
        seconds = time.perf_counter() - began
        size, calls = (after - then for after, then in zip(_written(), before, strict=True))
        assert len(read_report(Path(folder)).findings) == ranks
    return seconds, size, calls


def _measure(count, workers, folder):
    background.start_thread = lambda function: False  # so that each write is made at once
    logging.disable(logging.INFO)
    one_round(2)
    seconds, size, calls = one_round(count, workers)
    cells = {
        "reading, merging and writing the job's report": f"{seconds * 1000:.0f} ms",
        "written for each rank, in one round of reports": (
            f"{size / count / 1024:.1f} KiB in {calls / count:.0f} writes"
        ),
    }
    return Result("; ".join(cells.values()), values=cells)


def ranks():
    """What a job's one report costs, by its count of ranks."""
    for count, workers in (16, 0), (128, 0), (1024, 0), (1024, 4):
        case = Case(f"{count} ranks {workers} workers", partial(_measure, count, workers))
        row = f"{count:,} ranks" + f" with {workers} workers each" * bool(workers)
        yield Figures("ranks", row, [case], lambda results: results[0].values)
