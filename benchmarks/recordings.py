"""Judges the recorded runs again, and compares the conclusions with those that are stored."""

import difflib
import json
from functools import partial
from pathlib import Path

from benchmarks import recording
from benchmarks.suite import ROOT, Case, Figures, Result, misses

FOLDER = ROOT / "tests" / "core" / "recordings"
FIELD = FOLDER / "field"  # other people's programs; each other folder is a group of our scenarios
# Rates change at every review, so they are noted only this often, and when anything else changes.
RATES_EVERY_SECONDS = 20


def conclusions(path):
    """One line for each time that the answer changes: when, the verdict, and each finding."""
    lines, last_answer, last_seconds = [], None, 0.0
    for moment, judge in recording.replay(path):
        findings = judge.findings
        answer = judge.verdict, list(map(_what, findings))
        parts = [f"{_what(each)}, {_how_much(each)}" for each in findings]
        if judge.rules_out_per_second:
            parts.append(f"rules out {judge.rules_out_per_second:.3g}/s")
        line = "; ".join([f"{moment.seconds:.0f} s: {judge.verdict}", *parts])
        if answer != last_answer or moment.seconds - last_seconds >= RATES_EVERY_SECONDS:
            lines.append(line)
            last_answer, last_seconds = answer, moment.seconds
    return lines + [line] * (line != lines[-1])


def _what(finding):
    parts = [
        f"{finding.confidence} {finding.verdict}" + ("" if finding.active else " (ended)"),
        finding.kind,
        *(f"{Path(site.file or site.native or '').name}:{site.line}" for site in finding.sites),
        finding.holder,
        finding.package and finding.package.name,
    ]
    return ", ".join(filter(None, parts))


def _how_much(finding):
    amounts = {"/s": finding.per_second, "/step": finding.per_step, " at most": finding.ceiling}
    return " ".join(f"{amount:.3g}{unit}" for unit, amount in amounts.items() if amount is not None)


def stored_conclusions(group):
    return json.loads((group / "conclusions.json").read_text())


def _compare(group, folder):
    stored, paths, wrong = stored_conclusions(group), sorted(group.glob("*.xz")), []
    for path in paths:
        before, now = stored.get(path.stem, []), conclusions(path)
        if now != before:
            wrong.append(path.stem)
            print(*difflib.unified_diff(before, now, path.stem, "today", lineterm=""), sep="\n")
    return Result(f"{len(paths)} recordings", wrong, {"recordings": len(paths)})


def _accept(group, folder):
    found = {path.stem: conclusions(path) for path in sorted(group.glob("*.xz"))}
    (group / "conclusions.json").write_text(json.dumps(found, indent=0) + "\n")
    return Result("stored", values={"recordings": len(found)})


def _add(file, path, folder):
    path.parent.mkdir(exist_ok=True)
    recording.pack(file, path, keep_code=path.parent != FIELD)
    print(*conclusions(path), sep="\n")
    return _accept(path.parent, folder)


def _cells(results):
    count = sum(each.values["recordings"] for each in results)
    same = count - sum(len(each.wrong) for each in results)
    return {"the same conclusions": f"{same} of {count}", "misses": misses(results)}


def recordings(accept=False, add=()):
    """Recorded runs of the scenarios and the field's programs, judged again.

    `accept` stores today's conclusions. `add=FILE,GROUP/NAME` packs a process's recording, and
    shows and stores its conclusions.
    """
    if add:
        if len(add) != 2 or add[1].count("/") != 1 or not Path(add[0]).is_file():
            raise SystemExit("`add` takes a recording's file and a name, as in FILE,field/NAME")
        run = partial(_add, Path(add[0]).resolve(), FOLDER / f"{add[1]}.xz")
        yield Figures("recordings", add[1], [Case("add", run)], _cells)
        return
    cases = [
        Case(group.name, partial(_accept if accept else _compare, group), at_once=2)
        for group in sorted(FOLDER.iterdir())
    ]
    field = [case for case in cases if case.name == FIELD.name]
    yield Figures("recordings", "scenarios", [it for it in cases if it not in field], _cells)
    yield Figures("recordings", "other people's programs", field, _cells)
