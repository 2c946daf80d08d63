"""How `leakwatch run` reaches each Python in its command: a few variables, and what they mean."""

from __future__ import annotations

import os
import site
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

_PATH = "_LEAKWATCH_STARTUP_PATH"  # the folder of our sitecustomize; leakwatch.pth reads it
PROGRAM = "_LEAKWATCH_PROGRAM"  # the pid of the nearest program
NO_PROGRAM = "none"  # on Windows, an empty variable is no variable
NOTE = "_LEAKWATCH_FOLDER_NOTE"
JOB_FOLDER, SPOOL = "_LEAKWATCH_JOB_FOLDER", "_LEAKWATCH_SPOOL"
VARIABLES = (_PATH, PROGRAM, NOTE, JOB_FOLDER, SPOOL)
OFF_WORDS = ("0", "false", "no", "off")  # for a variable such as LEAKWATCH_ENABLED


def with_variables(
    environment: Mapping[str, str], note: Path | None = None, folder: Path | None = None
) -> dict[str, str]:
    """The command's environment. Either the command is a program, which chooses the run's folder
    and writes it into the file `note`, or `leakwatch run` has chosen that `folder`."""
    path = os.path.join(os.path.dirname(__file__), "path")
    ours = {_PATH: path, PROGRAM: NO_PROGRAM, NOTE: note, JOB_FOLDER: folder}
    if not _has_pth_file():
        ours["PYTHONPATH"] = os.pathsep.join(filter(None, [path, environment.get("PYTHONPATH")]))
    return without_variables(environment) | {name: str(it) for name, it in ours.items() if it}


def without_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a process that is not to be watched."""
    return {name: value for name, value in environment.items() if name not in VARIABLES}


def _has_pth_file() -> bool:
    """False where leakwatch is on the path without being installed in this Python."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return any(os.path.exists(f"{folder}/leakwatch.pth") for folder in folders)


def is_under_run() -> bool:
    return _PATH in os.environ


def what_python_runs(arguments: Sequence[str]) -> str:
    """The module, or the script's base name, in what follows `python`. Empty for `-c` and the like."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return os.path.basename(word)
        letter, rest = _letter_with_value(word)
        if letter == "c" or word == "-":
            break
        value = (rest or next(words, "")) if letter else ""
        if letter == "m":
            return value
    return ""


def program_name(arguments: Sequence[str]) -> str:
    return what_python_runs(arguments)[:40] or "python"


def _letter_with_value(word: str) -> tuple[str, str]:
    """The first letter that takes a value in an option such as "-um", and what follows it."""
    at = next((at for at, each in enumerate(word) if each in "cmWX" and word[1] != "-"), len(word))
    return word[at : at + 1], word[at + 1 :]


def is_launcher(arguments: Sequence[str]) -> bool:
    """Whether it only starts other Python processes."""
    if not (name := what_python_runs(arguments).removesuffix(".exe")):
        return False  # most workers, which are spared the import
    from leakwatch.libraries import LIBRARIES

    return any(name in library.launchers for library in LIBRARIES)


def is_program() -> bool:
    """Whether `leakwatch run` has given this process a whole watch of its own."""
    return os.environ.get(PROGRAM) == str(os.getpid())


def is_supervised() -> bool:
    """Whether this is the very program that `leakwatch run` waits for. That need not be its child:
    on Windows, a virtual environment's python.exe starts the real one."""
    return bool(os.environ.get(NOTE)) and is_program()


def job_folder_for(wanted: Path | None) -> Path | None:
    """The folder of a rank's job: that of `leakwatch run`, unless the rank wants another."""
    from pathlib import Path

    folder = os.environ.get(JOB_FOLDER)
    return Path(folder) if folder and Path(folder).is_relative_to(wanted or folder) else wanted
