"""What is remembered of processes that have ended, in bounded space."""

from __future__ import annotations

from leakwatch.analysis.merge import ended
from leakwatch.report import Report

MOST_WITH_FINDINGS = 64
MOST_WITHOUT = 32


class Departed:
    """Keeps the last of each name, so that workers that are replaced each epoch do not add up."""

    def __init__(self) -> None:
        self._with_findings: dict[object, Report] = {}
        self._without: dict[object, Report] = {}

    def add(self, part: Report) -> None:
        places = tuple(
            (f.kind, f.sites and (f.sites[0].file, f.sites[0].line)) for f in part.findings
        )
        kept, most = (
            (self._with_findings, MOST_WITH_FINDINGS) if places else (self._without, MOST_WITHOUT)
        )
        key = (part.processes[0].name, places)
        kept.pop(key, None)
        kept[key] = ended(part)
        if len(kept) > most:
            del kept[next(iter(kept))]

    @property
    def reports(self) -> list[Report]:
        return [*self._with_findings.values(), *self._without.values()]
