"""Keeps results with the commit at which they were taken, and writes the docs' tables from them.

`SUITE.jsonl` has the latest result of each case. `figures.jsonl` has the cells of the tables, which
are replaced once all the cases behind them have run at one commit.
"""

import hashlib
import json
import re
import subprocess
from dataclasses import asdict

from benchmarks.suite import ROOT, Result

TRACKED = ROOT / "benchmarks" / "results"
DOC = ROOT / "docs" / "benchmarks.md"
# What a result depends on. A commit of results or docs changes none of it.
MEASURED = ("leakwatch", "examples", "benchmarks", "tests/core/recordings", ":!benchmarks/results")
_TABLE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def current_commit():
    """The last one that changed what is measured, and after a `+` a digest of any edits since."""

    def git(*arguments):
        return subprocess.check_output(["git", *arguments, "--", *MEASURED], cwd=ROOT)

    commit, edits = git("log", "-1", "--format=%H").decode()[:7], git("diff", "HEAD")
    return f"{commit}+{hashlib.sha256(edits).hexdigest()[:4]}" if edits else commit


class Store:
    def __init__(self, folder, suite):
        self._cases_file, self._figures_file = folder / f"{suite}.jsonl", folder / "figures.jsonl"
        self._results = {each["case"]: Result(**each) for each in _read(self._cases_file)}

    def results(self, cases, commit):
        """Those of these cases that were taken at this commit."""
        found = (self._results.get(case.name) for case in cases)
        return [each for each in found if each and each.commit == commit]

    def add(self, result):
        self._results[result.case] = result
        _write(self._cases_file, [asdict(self._results[name]) for name in sorted(self._results)])

    def update_figures(self, all_figures, commit):
        stored = _read(self._figures_file)
        for figures in all_figures:
            results = self.results(figures.cases, commit)
            if results and len(results) == len(figures.cases):
                cells = figures.cells(results)
                new = {"table": figures.table, "row": figures.row, "commit": commit, "cells": cells}
                at = next((n for n, old in enumerate(stored) if _overlap(old, new)), len(stored))
                stored[at:] = [new, *(old for old in stored[at:] if not _overlap(old, new))]
        _write(self._figures_file, stored)


def _overlap(old, new):
    is_same_row = (old["table"], old["row"]) == (new["table"], new["row"])
    return is_same_row and old["cells"].keys() & new["cells"].keys()


def with_tables(text):
    """The text, with each table between its markers made anew from the stored figures."""
    stored = _read(TRACKED / "figures.jsonl")

    def table(match):
        return match[1] + _table([it for it in stored if it["table"] == match[2]]) + match[3]

    return _TABLE.sub(table, text)


def _table(entries):
    if not entries:
        return "Not measured yet.\n"
    columns = list(dict.fromkeys(column for each in entries for column in each["cells"]))
    lines = [["", *columns, "taken at"], ["---"] * (len(columns) + 2)]
    for row in dict.fromkeys(each["row"] for each in entries):
        parts = [each for each in entries if each["row"] == row]
        cells = {column: text for each in parts for column, text in each["cells"].items()}
        commits = ", ".join(dict.fromkeys(each["commit"] for each in parts))
        lines.append([row, *(cells.get(column, "") for column in columns), commits])
    escaped = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def _read(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines())) if path.exists() else []


def _write(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")  # so that a stop in mid-write loses nothing
    draft.write_text("".join(f"{json.dumps(it, ensure_ascii=False)}\n" for it in entries), "utf-8")
    draft.replace(path)
