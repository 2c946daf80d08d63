"""Records all that a judge is given, so that a later version can judge the same run again.

Set the variable to a folder. Each process then writes one file, which `benchmarks.recording` reads.
"""

from __future__ import annotations

import json
import os
from dataclasses import replace

from leakwatch.analysis.leaks.judge import Judge
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.model.codec import to_plain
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
        self._write("inspection", [suspect.metric.kind, _masked(inspection)])
        super().conclude(suspect, inspection)

    def _write(self, what: str, value: object) -> None:
        with open(self._path, "a", encoding="utf-8", opener=opener) as file:
            file.write(json.dumps([what, to_plain(value)]) + "\n")


def _masked(inspection: Inspection) -> Inspection:
    def masked(call: Call) -> Call:
        return call._replace(context=masked_source(call.context))

    return replace(
        inspection,
        context={line: masked_source(code) for line, code in inspection.context.items()},
        keepers=tuple(map(masked, inspection.keepers)),
        handed_to=tuple(map(masked, inspection.handed_to)),
        touching=inspection.touching and masked(inspection.touching),
    )
