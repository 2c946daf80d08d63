"""The report as `watch.report` gives it: one that prints itself, and draws itself in a notebook."""

from __future__ import annotations

from pathlib import Path

from leakwatch.outputs.text import diagnosis
from leakwatch.report import Report


class ShownReport(Report):
    __slots__ = ("_folder",)  # a slot, so that it stays out of the JSON
    _folder: Path | None

    @classmethod
    def of(cls, report: Report, folder: Path | None) -> ShownReport:
        shown = cls(**vars(report))
        object.__setattr__(shown, "_folder", folder)
        return shown

    def __reduce__(self) -> tuple[object, ...]:
        return ShownReport.of, (Report(**vars(self)), self._folder)

    def __str__(self) -> str:
        return diagnosis(self)

    def _repr_html_(self) -> str:
        from leakwatch.outputs.html.page import render  # Jinja is loaded only for a page

        return render(self, self._folder, whole_page=False)
