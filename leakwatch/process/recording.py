"""Records all that a judge is given, so that a later version can judge the same run again.

Set the variable to a folder. Each process then writes one file, which `benchmarks.recording` reads.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import is_dataclass, replace

from leakwatch.analysis.leaks.judge import Judge
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.model.readings import Call, Inspection, Reading, Source
from leakwatch.support.files import opener
from leakwatch.support.masking import masked_source

VARIABLE = "_LEAKWATCH_RECORD"


def new_judge(name: str, can_trace: bool = True) -> Judge:
    if folder := os.environ.get(VARIABLE):
        os.makedirs(folder, exist_ok=True)
        return _RecordingJudge(f"{folder}/{name}.jsonl", can_trace)
    return Judge(can_trace)


class _RecordingJudge(Judge):
    def __init__(self, path: str, can_trace: bool) -> None:
        super().__init__(can_trace)
        self._path = path
        self._numbers: dict[Source, int] = {}
        self._write("start", can_trace)

    def add(self, reading: Reading) -> None:
        traced = reading.traced
        for source in (traced or {}).keys() - self._numbers.keys():
            self._numbers[source] = len(self._numbers)
            self._write("source", source)
        amounts = traced and [(self._numbers[each], round(traced[each])) for each in traced]
        self._write("reading", {**vars(reading), "traced": amounts})
        super().add(reading)

    def conclude(self, suspect: Suspect, inspection: Inspection) -> None:
        context = {line: masked_source(code) for line, code in inspection.context.items()}
        self._write("inspection", [suspect.metric.kind, replace(inspection, context=context)])
        super().conclude(suspect, inspection)

    def _write(self, what: str, value: object) -> None:
        with open(self._path, "a", encoding="utf-8", opener=opener) as file:
            file.write(json.dumps([what, _plain(value)]) + "\n")


def _plain(value: object) -> object:
    """A mapping becomes a list of pairs, since JSON has only strings for keys."""
    if isinstance(value, Call):
        value = value._replace(context=masked_source(value.context))
    if is_dataclass(value):
        return {name: _plain(each) for name, each in vars(value).items()}
    if isinstance(value, Mapping):
        return list(map(_plain, value.items()))
    return list(map(_plain, value)) if isinstance(value, (tuple, list, frozenset)) else value
