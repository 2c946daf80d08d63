"""An example program with its arguments. Each catalog adds the answer that is right for it."""

import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import ClassVar

EXAMPLES = Path(__file__).parent.parent / "examples"
_MARK = re.compile(r"# (?:leaks|takes the memory)(?:: (.+))?$")


@dataclass(frozen=True)
class Example:
    FOLDER: ClassVar[Path]

    command: str  # a script's name, then its arguments
    _: KW_ONLY
    source: str | None = None  # the file with the marked lines, if not the script itself
    mark: str | None = None  # the variant that a marked line must name; by default an argument

    @property
    def script(self):
        return self.FOLDER / f"{self.command.split()[0]}.py"

    @property
    def arguments(self):
        return self.command.split()[1:]

    @property
    def lines(self):
        """The (file name, line number) pairs that are marked for this variant, or for all."""
        path = self.FOLDER / self.source if self.source else self.script
        variants = {self.mark} if self.mark else set(self.arguments)
        marks = enumerate(map(_MARK.search, path.read_text().splitlines()), 1)
        return {
            (path.name, number)
            for number, mark in marks
            if mark and (not mark[1] or variants & set(mark[1].split(", ")))
        }
