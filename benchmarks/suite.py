"""What a suite is made of: cases to run, and the figures in the docs that come from them.

A suite is a function that yields `Figures`. Its keyword arguments are its settings, and the first
line of its docstring is what `--list` shows. Nothing here imports leakwatch, whose import is timed.
"""

import contextlib
import fcntl
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Result:
    said: str = ""  # the answer, in one line
    wrong: list[str] = field(default_factory=list)  # the checks that failed
    values: dict = field(default_factory=dict)  # whatever the suite's figures need, as plain JSON
    # The runner fills these in.
    case: str = ""
    commit: str = ""
    at_once: int = 1


@dataclass(frozen=True)
class Case:
    name: str
    # Given an empty folder, in a process of its own. So it must be a function that can be pickled.
    run: Callable[[Path], Result]
    tags: Sequence[str] = ()  # the words that choose it, besides those of its name
    at_once: int = 1  # how many like it may share the machine
    environment: str | None = None  # the virtual environment that runs it, if not the current one
    install: Callable[[], None] | None = None  # what else `--install` does for it


@dataclass(frozen=True)
class Figures:
    """Some cells of one row of a table in docs/benchmarks.md."""

    table: str
    row: str
    cases: Sequence[Case]
    cells: Callable[[list[Result]], dict[str, str]]  # by the name of the column


class CannotRun(Exception):
    """This machine lacks something that the case needs. The case is skipped."""


def make(target):
    subprocess.run(["make", "--no-print-directory", "-s", target], cwd=ROOT, check=True)


@contextlib.contextmanager
def locked(folder):
    """For what several cases share, and the first of them makes."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def failed(checks):
    return [name for name, is_right in checks.items() if not is_right]


def count_right(results, *checks):
    """Such as "3 of 4": by these checks, or else by all."""
    right = sum(not any(not checks or it in checks for it in each.wrong) for each in results)
    return f"{right} of {len(results)}"


def misses(results):
    return "; ".join(f"`{each.case}`: {', '.join(each.wrong)}" for each in results if each.wrong)


def runs_at_once(results):
    return {"runs at once": ", ".join(map(str, sorted({each.at_once for each in results})))}


def right_and_misses(results):
    return {"right": count_right(results), "misses": misses(results)}


def as_said(results, column="result"):
    """For cases whose answer is a measurement."""
    return {column: "; ".join(each.said for each in results)}
