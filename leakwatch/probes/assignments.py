"""Finds in the source the line that made a holder, where none was recorded.

What is older than the watch has no recorded line. Under a callback, that is most of the data.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from leakwatch.probes import statements
from leakwatch.probes.holder_owner import users_files, variable_of
from leakwatch.probes.tracer import origin_at
from leakwatch.report import Site, Use

# A holder is looked up if it has this share of the account.
LEAST_SHARE = 0.01
# Parsing holds the GIL, so the searches stop after this much in all, or about a tenth of a second.
MOST_PARSED_CHARACTERS = 200_000

_Path = Sequence[tuple[str, str]]  # each name from the root on, with its type


class Assignments:
    """Looks each holder up once."""

    def __init__(self) -> None:
        self._found: dict[str, Site | None] = {}
        self._characters_left, self._last_parsed = MOST_PARSED_CHARACTERS, ""

    def added_to(self, uses: Sequence[Use], paths: Mapping[str, _Path]) -> tuple[Use, ...]:
        least = LEAST_SHARE * sum(use.bytes for use in uses)
        wanted = [it.holder for it in uses if it.holder and it.bytes >= least and not it.sites]
        new = [holder for holder in wanted if paths.get(holder) and holder not in self._found]
        texts = {file: _text_of(file) for file in users_files(())} if new else {}
        for holder in new:
            self._found[holder] = self._find(paths[holder], texts)
        return tuple(
            it if it.sites else replace(it, assigned_at=self._found.get(it.holder or ""))
            for it in uses
        )

    def _find(self, path: _Path, texts: Mapping[str, str]) -> Site | None:
        """The line that assigns to the last name on the path that any line of the user's assigns to.
        If several do, the source does not say which of them ran."""
        for name, owner, _ in (variable_of(path[:end]) for end in range(len(path), 1, -1)):
            assigns = re.compile(rf"{re.escape(name)}\b[^=\n(]*=(?!=)")
            near = {file: text for file, text in texts.items() if name and assigns.search(text)}
            size = sum(len(text) for file, text in near.items() if file != self._last_parsed)
            if size > self._characters_left:
                return None
            self._characters_left -= size
            self._last_parsed = next(reversed(near), self._last_parsed)
            if lines := statements.lines_assigning(name, owner, near):
                first, *others = lines
                return None if others else origin_at(first.file, first.line, "stores").site
        return None


def _text_of(file: str) -> str:
    was_cached, text = file in linecache.cache, "".join(linecache.getlines(file))
    if not was_cached:
        linecache.cache.pop(file, None)
    return text
