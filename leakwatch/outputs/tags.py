"""Chooses which names get a tag in TensorBoard, and spells the user's text safely in a tag."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import chain, count

from leakwatch.outputs.phrases import short_path

# The most names in each family of tags, which keeps them few enough to scroll through.
MOST_NAMES = {
    "at_a_glance/line": 3,
    "at_a_glance/worker": 3,
    "objects": 20,
    "sites": 16,
    "tracemalloc": 24,
    "workers": 16,
    "roles": 12,
    "nodes": 16,
    "gpu": 16,
}
LONGEST_PART = 60


def safe(name: str) -> str:
    """Makes a name safe as one part of a tag. A long name keeps its end, which may have its number."""
    part = re.sub(r"[^\w.:-]+", "_", name).encode(errors="replace").decode()
    half = LONGEST_PART // 2
    return part if len(part) <= LONGEST_PART else f"{part[: half - 2]}..{part[-half:]}"


class Tags:
    """Admits names until a family is full. An admitted name stays, so that its curve continues."""

    def __init__(self) -> None:
        self._admitted: dict[str, set[object]] = defaultdict(set)
        self._files: dict[str, str] = {}

    def has(self, family: str, name: object) -> bool:
        return name in self._admitted[family]

    def admit(self, family: str, name: object) -> bool:
        if len(self._admitted[family]) < MOST_NAMES[family]:
            self._admitted[family].add(name)
        return self.has(family, name)

    def place(self, file: str, line: int | None) -> str:
        """A tag for a line, such as `maze.py:31`. A second file of that name gets `envs/maze.py:31`."""
        if file not in self._files:
            parts = [safe(part) for part in re.split(r"[/\\]", file) if part]
            least = short_path(file).count("/") + 1
            longer = ("/".join(parts[-depth:]) for depth in range(least, len(parts) + 1))
            numbered = (f"{'/'.join(parts[-least:])}-{number}" for number in count(2))
            taken = set(self._files.values())
            self._files[file] = next(it for it in chain(longer, numbered) if it not in taken)
        return f"{self._files[file]}:{line}"
