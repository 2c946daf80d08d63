"""The view's state: the report, which rows are open, their order, and the cursor."""

from __future__ import annotations

from typing import get_args

from leakwatch.outputs.live_view.rows import Baseline, Path, Row, Sort, key_of, visible_rows
from leakwatch.report import Report


class Tree:
    def __init__(self, opened_at: float) -> None:
        self.baseline = Baseline(opened_at)
        self.report = Report()
        self.sort: Sort = "size"
        self.rows: list[Row] = []
        self.cursor = 0
        self.top = 0  # the first row on the screen
        self.height = 1  # how many rows the screen has room for
        self.problem = ""  # why the last read failed
        self.is_asking = False  # from the user's request until the next measurement
        self._opened: set[Path] = set()
        self._has_been_used = False

    @property
    def selected(self) -> Row | None:
        return self.rows[self.cursor] if self.rows else None

    def update(self, report: Report) -> None:
        self.is_asking &= report.usage == self.report.usage
        self.report, self.baseline = report, self.baseline.updated(report)
        hosts = [it for it in self.baseline.usage.values() if not it.device]
        if hosts and not self._has_been_used:
            # Processes answer one by one, so the largest may not be the first.
            largest = (key_of(max(hosts, key=lambda it: it.bytes)),)
            self._opened, self.top = {largest}, 0
            self._rebuild(largest)
        else:
            self._rebuild()

    def scroll(self, height: int) -> None:
        """Scrolls as little as it takes to have the cursor on a screen of this many rows."""
        self.height = height
        top = self.top if self._has_been_used else self._top_to_show_contents()
        top = min(top, self.cursor, len(self.rows) - height)
        self.top = max(top, self.cursor - height + 1, 0)

    def move(self, rows: int) -> None:
        self._has_been_used = True
        self.cursor = max(0, min(self.cursor + rows, len(self.rows) - 1))

    def toggle(self) -> None:
        if (row := self.selected) and row.item.contents:
            self._has_been_used = True
            self._opened ^= {row.path}
            self._rebuild()
            self.top = max(self.top, self._top_to_show_contents())

    def open(self) -> None:
        """Opens the row, or goes into it if it is open."""
        if self.selected and self.selected.is_open:
            self.move(1)
        else:
            self.toggle()

    def close(self) -> None:
        """Closes the row, or goes to its parent if it is closed."""
        if (row := self.selected) and row.is_open:
            self.toggle()
        elif row:
            self.move(self._index_of(row.path[:-1]) - self.cursor)

    def next_sort(self) -> None:
        sorts = get_args(Sort)
        self.sort = sorts[(sorts.index(self.sort) + 1) % len(sorts)]
        self._rebuild()

    def _rebuild(self, path: Path = ()) -> None:
        """Puts the cursor on this path, or else on the row that it was on."""
        path = path or (self.selected.path if self.selected else ())
        self.rows = visible_rows(self.baseline, self.report, self._opened, self.sort)
        self.cursor = self._index_of(path)

    def _index_of(self, path: Path) -> int:
        nearest = max(0, min(self.cursor, len(self.rows) - 1))
        return next((at for at, row in enumerate(self.rows) if row.path == path), nearest)

    def _top_to_show_contents(self) -> int:
        path = self.selected.path if self.selected else ()
        return self.cursor + sum(it.path[: len(path)] == path for it in self.rows) - self.height
