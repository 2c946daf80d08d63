"""What `leakwatch run` was asked to start, and the variables that it would have had alone."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from leakwatch import startup

_PYTHON_SUFFIXES, _SHELL_SUFFIXES = (".py", ".pyc", ".pyz"), (".sh", ".bat", ".cmd")
_BINARY_STARTS = (b"\x7fELF", b"MZ\x90", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_ZIP_START = b"PK\x03\x04"  # `python` runs an archive that has a __main__.py
# Linux reads no more of a `#!` line.
_FIRST_LINE_BYTES = 256
# With these, Python reads no `sitecustomize` of ours.
_ISOLATING_FLAG = re.compile(r"-[a-zA-Z]*[EIS]")


class CommandError(Exception):
    """The command would not start without leakwatch either."""


class Command(NamedTuple):
    words: list[str]
    # Whether it is sure to start a watch of its own. If not, `leakwatch run` keeps the run's report.
    is_program: bool

    def cannot_start(self, error: OSError) -> CommandError:
        return CommandError(f"{self.words[0]} cannot be started: {error.strerror}")


def original_environment() -> dict[str, str]:
    """As this process was given it. Python sets LC_CTYPE in the C locale, and an import may set more."""
    with contextlib.suppress(OSError):  # there is no /proc
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        pairs = (entry.partition("=") for entry in entries)
        return {name: value for name, equals, value in pairs if name and equals}
    return dict(os.environ)


def resolve(name: str, arguments: Sequence[str], is_module: bool) -> Command:
    """What a shell could run is run as a shell would. Our own Python is only for the rest."""
    if is_module:
        top = name.partition(".")[0] or "-"
        if not (PathFinder.find_spec(top, [""]) or importlib.util.find_spec(top)):
            raise CommandError(f"there is no module named {name}")
        return _our_python(["-m", name, *arguments])
    if name.endswith(_PYTHON_SUFFIXES) and not os.path.dirname(name) and os.path.isfile(name):
        return _our_python([name, *arguments])
    for word in (name, os.path.join(os.curdir, name)):
        if (path := shutil.which(word)) and os.path.isfile(path):
            return _executable(word, path, arguments)
    if _is_python_script(Path(name)):
        return _our_python([name, *arguments])
    if os.path.isfile(name):
        raise CommandError(
            f"{name} is not executable: put its interpreter first, as in `bash {name}`"
        )
    raise CommandError(f"there is no {'script' if Path(name).suffix else 'command'} {name}")


def _executable(word: str, path: str, arguments: Sequence[str]) -> Command:
    line = _first_line(path)
    if line.startswith(b"#!"):
        return Command([word, *arguments], _is_program([*_interpreter(line), path, *arguments]))
    if path.endswith(_PYTHON_SUFFIXES) or line.startswith(_ZIP_START):
        return _our_python([path, *arguments])
    if b"\0" not in line and os.name == "posix":
        return Command(["/bin/sh", path, *arguments], False)  # as execvp does with a text file
    return Command([word, *arguments], _is_program([path, *arguments]))


def _our_python(arguments: list[str]) -> Command:
    words = [sys.executable, *arguments]
    return Command(words, _is_program(words))


def _is_program(words: Sequence[str]) -> bool:
    is_isolated = any(map(_ISOLATING_FLAG.match, words[1:]))
    return _is_our_python(words[0]) and not (is_isolated or startup.is_launcher(words[1:]))


def _is_python_script(path: Path) -> bool:
    """Of what is not executable: anything that `python` can run, and that is not plainly for another."""
    if os.path.isdir(path):
        return os.path.exists(path / "__main__.py")
    if not os.path.isfile(path) or path.suffix in _PYTHON_SUFFIXES:
        return os.path.exists(path)  # it may be a pipe, from `<(...)`
    line = _first_line(path)
    if line.startswith(b"#!"):
        return b"python" in line
    return not (path.suffix in _SHELL_SUFFIXES or line.startswith(_BINARY_STARTS))


def _first_line(path: str | Path) -> bytes:
    """A file that can be run but not read is a binary one, and is given the line of such a file."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.readline(_FIRST_LINE_BYTES)
    return b"\0"


def _interpreter(line: bytes) -> list[str]:
    """The words of a `#!` line, with the path that `env` would find in place of `env`."""
    words = os.fsdecode(line[2:]).split()
    if len(words) > 1 and os.path.basename(words[0]) == "env":
        name, *options = [word for word in words[1:] if word != "-S"] or [""]
        return [shutil.which(name) or name, *options]
    return words


def _is_our_python(path: str) -> bool:
    """The same file in another folder is another virtual environment's."""
    with contextlib.suppress(OSError, ValueError):
        is_beside = os.path.samefile(os.path.dirname(path), os.path.dirname(sys.executable))
        return is_beside and os.path.samefile(path, sys.executable)
    return False
