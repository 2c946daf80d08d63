"""Reads what `leakwatch.process.recording` wrote: judges it again, or packs it small enough to keep."""

import json
import lzma
import re

from benchmarks.made_up import inspection_of
from leakwatch.analysis.leaks.judge import Judge
from leakwatch.model.readings import (
    KIB,
    Blocks,
    Call,
    CalledPackages,
    Cycle,
    Holder,
    Inspection,
    Line,
    Moment,
    Pool,
    PreallocatedBuffer,
    Reading,
    Source,
    WarmUp,
)
from leakwatch.report import Frame, Package, Site, Vitals

# A source that never holds this much is left out of a packed recording.
LEAST_PACKED_BYTES = 128 * KIB


def rows(path):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        found = (json.loads(line) for line in file if line.endswith("\n"))
        return [(what, dict(value) if what == "reading" else value) for what, value in found]


def readings(recorded):
    sources = [
        Source(Pool(pool), Line(*line), Line(*inner), WarmUp(*patience))
        for pool, line, inner, patience in (value for what, value in recorded if what == "source")
    ]
    for at, (what, value) in enumerate(recorded):
        if what == "reading":
            traced = value["traced"]
            traced = None if traced is None else {sources[n]: amount for n, amount in traced}
            parts = {"moment": Moment(*value["moment"]), "vitals": Vitals(**value["vitals"])}
            yield at, Reading(**{**value, **parts, "traced": traced})


def replay(path):
    """Gives each moment, with the judge as it stands then. A look at the heap is answered with the
    nearest one that was recorded for the same lines or, failing that, with nothing but the lines."""
    recorded = rows(path)
    looks = [
        (at, value[0], _inspection(value[1]))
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


def _inspection(value):
    def by_line(pairs, build):
        return {Line(*line): build(each) for line, each in pairs}

    def frames(stack):
        return tuple(Frame(**frame) for frame in stack)

    def named(each):
        return {**each, "path": tuple(map(tuple, each["path"]))}

    def site(it):
        native_stack = tuple(it.get("native_stack", ()))
        return Site(**{**it, "stack": frames(it["stack"]), "native_stack": native_stack})

    def package(it):
        return it and Package(**it)

    def call(it):
        return it and Call(site(it[0]), *it[1:3], *map(package, it[3:]))

    def holder(it):
        stored_at = tuple(map(site, it.get("stored_at", ())))
        more = {"packages": tuple(map(package, it.get("packages", ()))), "stored_at": stored_at}
        return Holder(**{**named(it), "shares": by_line(it["shares"], float), **more})

    def beneath(it):
        return CalledPackages(*(tuple(map(package, each)) for each in it))

    cycle = value.get("cycle")
    built = {
        "sites": by_line(value["sites"], site),
        "beneath": by_line(value.get("beneath", ()), beneath),
        "keepers": tuple(map(call, value.get("keepers", ()))),
        "handed_to": tuple(map(call, value.get("handed_to", ()))),
        "touching": call(value.get("touching")),
        "cycle": cycle and Cycle(cycle[0], package(cycle[1])),
        "blocks": by_line(value["blocks"], lambda it: Blocks(**it)),
        "context": by_line(value["context"], str),
        "frames": by_line(value["frames"], lambda it: frozenset(frames(it))),
        "holders": tuple(map(holder, value["holders"])),
        "reserves": tuple(PreallocatedBuffer(**named(it)) for it in value["reserves"]),
    }
    return Inspection(**{**value, **built})


def pack(path, out):
    """Without small sources, anyone's source text, or the folders of the machine that it ran on."""
    recorded = rows(path)
    traces = [value["traced"] or () for what, value in recorded if what == "reading"]
    large = sorted({n for traced in traces for n, amount in traced if amount >= LEAST_PACKED_BYTES})
    numbers, sources = {old: new for new, old in enumerate(large)}, iter(range(len(recorded)))
    with lzma.open(out, "wt") as file:
        for what, value in recorded:
            if what == "source" and next(sources) not in numbers:
                continue
            if what == "reading" and value["traced"]:
                value["traced"] = sorted(
                    (numbers[n], it) for n, it in value["traced"] if n in numbers
                )
            if what == "inspection":
                value[1]["context"] = []
                calls = [*value[1]["keepers"], *value[1]["handed_to"], value[1]["touching"]]
                for call in filter(None, calls):
                    call[0]["source"], call[1] = None, ""
                stores = (site for holder in value[1]["holders"] for site in holder["stored_at"])
                for site in (*(site for _, site in value[1]["sites"]), *stores):
                    site["source"] = None
            line = json.dumps([what, value], separators=(",", ":"))
            file.write(re.sub(r'"/[^"]*(?:-packages(/[^"]+")|(/[^"/]+"))', r'"\1\2', line) + "\n")
