"""Matches the lines of two runs by their text, since their numbers, files and folders may differ."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from leakwatch.report import Site

# A line counts as edited, rather than replaced, if this share of its words and signs is the same.
LEAST_ALIKE = 0.7

_TOKEN = re.compile(r"""#.*|"[^"]*"|'[^']*'|\w+|\S""")
_TARGET = re.compile(r"([\w., ]+?)\s*(?::[^=]+)?=(?!=)")

_Pair = tuple[int, int]


def match_lines(before: Sequence[Site], after: Sequence[Site]) -> dict[int, int]:
    """For each line of `after` that `before` has too, its index there. The surest matches come first."""
    matched: dict[int, int] = {}

    def take(candidates: Iterator[_Pair]) -> None:
        taken = set(matched.values())
        for new, old in sorted(candidates, key=remoteness):
            if new not in matched and old not in taken:
                matched[new] = old
                taken.add(old)

    def remoteness(pair: _Pair) -> tuple[float, int, int]:
        """Of several lines with one text, that of the nearest size is the same one."""
        new, old = after[pair[0]], before[pair[1]]
        gap = abs((new.bytes or 0) - (old.bytes or 0))
        return -_likeness(old, new), gap, abs((new.line or 0) - (old.line or 0))

    def alike_in(key: Callable[[Site], Hashable]) -> Iterator[_Pair]:
        olds, taken = defaultdict(list), set(matched.values())
        for old, site in enumerate(before):
            if old not in taken and (value := key(site)):
                olds[value].append(old)
        news = (new for new in range(len(after)) if new not in matched)
        return ((new, old) for new in news for old in olds.get(key(after[new]), ()))

    take(alike_in(lambda it: (_file(it), it.function, _tokens(it) or (it.line, it.native))))
    take(alike_in(lambda it: _tokens(it) and (it.function, _tokens(it))))
    take(alike_in(_tokens))
    take(alike_in(lambda it: _target(it) and (it.function, _target(it))))
    # A cell or a file that was gone has no text.
    take(alike_in(lambda it: it.file and not it.source and (_file(it), it.function)))
    nearby = (*alike_in(lambda it: it.function), *alike_in(_file))
    take(it for it in nearby if _likeness(before[it[1]], after[it[0]]) >= LEAST_ALIKE)
    return matched


def _file(site: Site) -> str:
    return (site.file or "").replace("\\", "/").rpartition("/")[2]


def _tokens(site: Site) -> tuple[str, ...]:
    """Without what a formatter changes: spaces, comments and the kind of quotes."""
    tokens = _TOKEN.findall(site.source or "")
    return tuple(it.replace('"', "'") for it in tokens if not it.startswith("#"))


def _target(site: Site) -> str:
    found = _TARGET.match(site.source or "")
    return found[1] if found else ""


def _likeness(old: Site, new: Site) -> float:
    """Lines that assign to different names are different lines, however alike their values."""
    if not (old.source and new.source) or _target(old) != _target(new):
        return 0.0
    return SequenceMatcher(None, _tokens(old), _tokens(new), autojunk=False).ratio()
