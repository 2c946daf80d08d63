"""Reads what `leakwatch.process.recording` wrote: judges it again, or packs it small enough to keep."""

import json
import lzma
import re
from dataclasses import replace

from benchmarks.made_up import inspection_of
from leakwatch.analysis.leaks.judge import Judge
from leakwatch.model.codec import from_plain
from leakwatch.model.readings import KIB, Inspection, Pool, Reading, Source, WarmUp

# A source of memory that never holds this much is left out of a packed recording.
LEAST_PACKED_BYTES = 128 * KIB
COUNTED_POOLS = (Pool.THREAD, Pool.DESCRIPTOR, Pool.PROCESS)
# A path, of which only the part within site-packages is kept, or else the file's name.
_PATH = re.compile(r'(?<=")/[^"]*(?:-packages(/[^"]+)|(/[^"/]+))')


def rows(path):
    """Pairs of "start", "source", "reading" or "inspection", and the value."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file if line.endswith("\n")]


def _source(value):
    """The codec refuses the infinite numbers that a warm-up may have."""
    rest = {key: each for key, each in value.items() if key != "warm_up"}
    return from_plain(Source, rest)._replace(warm_up=WarmUp(**value["warm_up"]))


def readings(recorded):
    sources = [_source(value) for what, value in recorded if what == "source"]
    for at, (what, value) in enumerate(recorded):
        if what == "reading":
            traced = value["traced"]
            traced = None if traced is None else {sources[n]: amount for n, amount in traced}
            yield at, replace(from_plain(Reading, {**value, "traced": None}), traced=traced)


def replay(path):
    """Gives each moment, with the judge as it stands then. A look at the heap is answered with the
    nearest one that was recorded for the same lines or, failing that, with nothing but the lines."""
    recorded = rows(path)
    looks = [
        (at, value[0], from_plain(Inspection, value[1]))
        for at, (what, value) in enumerate(recorded)
        if what == "inspection"
    ]
    judge = Judge(can_trace=recorded[0][1])
    for now, reading in readings(recorded):
        judge.add(reading)
        for suspect in judge.review():
            fitting = [
                (abs(at - now), at, seen)
                for at, kind, seen in looks
                if kind == suspect.metric.kind
                and (not suspect.lines or max(suspect.lines, key=suspect.lines.get) in seen.sites)
            ]
            judge.conclude(suspect, min(fitting)[2] if fitting else inspection_of(suspect.lines))
        yield reading.moment, judge


def pack(path, out, keep_code):
    """Without small sources, or the folders of the machine that it ran on.

    The judge reads the code near a leak to choose among holders, so keep that if it is ours to keep.
    """
    recorded = rows(path)
    pools = [value["pool"] for what, value in recorded if what == "source"]
    amounts = (it for what, value in recorded if what == "reading" for it in value["traced"] or ())
    kept = {n for n, amount in amounts if amount >= LEAST_PACKED_BYTES or pools[n] in COUNTED_POOLS}
    numbers, sources = {old: new for new, old in enumerate(sorted(kept))}, iter(range(len(pools)))
    with lzma.open(out, "wt") as file:
        for what, value in recorded:
            if what == "source" and next(sources) not in numbers:
                continue
            if what == "reading" and value["traced"]:
                value["traced"] = sorted((numbers[n], it) for n, it in value["traced"] if n in kept)
            line = json.dumps(
                [what, value if keep_code else _without_code(value)], separators=(",", ":")
            )
            file.write(_PATH.sub(r"\1\2", line) + "\n")


def _without_code(value):
    """Each key for source text has a default, so it can be left out."""
    if isinstance(value, dict):
        return {
            key: _without_code(it) for key, it in value.items() if key not in ("source", "context")
        }
    return list(map(_without_code, value)) if isinstance(value, (list, tuple)) else value
