"""Records a scenario's readings, so that later analysis can be tried on them in a moment.

python -m benchmarks.recording OUT.json.gz SCENARIO [ARGUMENTS]
"""

import gzip
import json
import os
import runpy
import sys

from benchmarks.catalog import SCENARIOS
from leakwatch.analysis.judge import Judge
from leakwatch.readings import Line, Moment, Pool, Reading, Source
from leakwatch.report import Vitals


def record(path, scenario, *arguments):
    rows, sources, add = [], {}, Judge.add

    def add_and_keep(judge, reading):
        if reading.vitals.python_blocks:  # this process's own, not a child's
            traced = reading.traced and [
                (sources.setdefault(source, len(sources)), round(amount))
                for source, amount in reading.traced.items()
            ]
            rows.append((reading.moment, vars(reading.vitals), traced, reading.sample_bytes))
        add(judge, reading)

    Judge.add = add_and_keep
    sys.path.insert(0, str(SCENARIOS))
    sys.argv = [scenario, *arguments]
    runpy.run_path(str(SCENARIOS / f"{scenario}.py"), run_name="__main__")
    named = [
        (pool, *((os.path.basename(file), *place) for file, *place in (line, inner)), *rest)
        for pool, line, inner, *rest in sources
    ]
    with gzip.open(path, "wt") as file:
        json.dump({"sources": named, "rows": rows}, file)


def replay(path):
    with gzip.open(path, "rt") as file:
        recorded = json.load(file)
    sources = [
        Source(Pool(pool), Line(*line), Line(*inner), *rest)
        for pool, line, inner, *rest in recorded["sources"]
    ]
    for moment, vitals, traced, sample_bytes in recorded["rows"]:
        amounts = None if traced is None else {sources[index]: amount for index, amount in traced}
        yield Reading(Moment(*moment), Vitals(**vitals), amounts, sample_bytes)


if __name__ == "__main__":
    record(*sys.argv[1:])
