"""What `leakwatch run` was asked to start."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from leakwatch import startup
from leakwatch.cli.common import Failure
from leakwatch.files import read_bytes

_EXECUTABLE_STARTS = (b"\x7fELF", b"MZ\x90", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"#!")
# With these, Python reads no `sitecustomize` of ours.
_ISOLATING_FLAG = re.compile(r"-[a-zA-Z]*[EIS]")


class Command(NamedTuple):
    words: list[str]
    # Whether it is sure to start a watch of its own. If not, `leakwatch run` keeps the run's report.
    is_program: bool


def resolve(name: str, arguments: Sequence[str], is_module: bool) -> Command:
    if is_module:
        if not importlib.util.find_spec(name.partition(".")[0] or "-"):
            raise Failure(f"there is no module named {name}")
        return _python([sys.executable, "-m", name, *arguments])
    if _is_python_script(Path(name)):
        return _python([sys.executable, name, *arguments])
    path = os.path.abspath(name) if os.path.isfile(name) else shutil.which(name)
    if path is None:
        raise Failure(f"there is no {'script' if Path(name).suffix else 'command'} {name}")
    if not os.access(path, os.X_OK):
        raise Failure(f"{name} is not executable: put its interpreter first, as in `bash {name}`")
    words = [name if shutil.which(name) else path, *arguments]
    if _is_our_python(path):
        return _python(words)
    is_program = _is_our_python(_interpreter_of(path)) and not startup.is_launcher([path])
    return Command(words, is_program)


def _python(words: list[str]) -> Command:
    is_isolated = any(map(_ISOLATING_FLAG.match, words[1:]))
    return Command(words, not (is_isolated or startup.is_launcher(words[1:])))


def _is_python_script(path: Path) -> bool:
    """Anything that `python` can run, and that is not plainly another program."""
    if path.is_dir():
        return (path / "__main__.py").exists()
    if not path.is_file():
        return path.exists()  # a pipe, from `<(...)`
    if path.suffix in (".py", ".pyc", ".pyz") or zipfile.is_zipfile(path):
        return True
    interpreter = _interpreter_of(path)
    if "python" in interpreter:  # a command that is installed beside a Python needs that one
        return Path(interpreter).parent != path.absolute().parent
    is_other = path.suffix in (".sh", ".bat", ".cmd")
    return not (is_other or _start_of(path).startswith(_EXECUTABLE_STARTS))


def _start_of(path: str | Path) -> bytes:
    with contextlib.suppress(PermissionError):  # a program need not be readable
        return read_bytes(path, 256)
    return b""


def _interpreter_of(path: str | Path) -> str:
    first_line = _start_of(path).partition(b"\n")[0]
    return os.fsdecode(first_line[2:]).strip() if first_line.startswith(b"#!") else ""


def _is_our_python(path: str) -> bool:
    """The same file in another folder is another virtual environment's."""
    is_beside = os.path.dirname(os.path.abspath(path)) == os.path.dirname(sys.executable)
    return is_beside and os.path.exists(path) and os.path.samefile(path, sys.executable)
