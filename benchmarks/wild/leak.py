"""One real leak: where it was reported, the releases to run, and the right answer."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.example import Example


@dataclass(frozen=True)
class RealLeak(Example):
    FOLDER = Path(__file__).parent / "programs"

    upstream: str  # the link to the report or the fix
    package: str  # the distribution that is at fault, or through which the program keeps memory
    faulty: str  # its release that leaks
    fixed: str | None  # its release that does not, or None if `--fixed` applies a workaround
    truth: str  # what ended the leak for those who reported it
    beside: tuple[str, ...] = ()  # other requirements, pinned
    seconds: int = 60
    beside_fixed: tuple[str, ...] | None = None  # if the fixed release needs others than `beside`
    is_launched: bool = False  # watched by `leakwatch run`, and not from within the program
    holders: tuple[str, ...] = ()  # the holder's name must have one of these in it, if any is given
    is_users_fault: bool = False  # the program keeps the memory, so no package is to be named
