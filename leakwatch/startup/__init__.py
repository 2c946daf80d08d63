"""Starts a watch as the interpreter starts, in each Python process under `leakwatch run`.

A *program* has a whole watch of its own. It is a Python process with nothing above it but shells
and launchers. Every other one is a worker of the nearest program.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

_PATH = "_LEAKWATCH_STARTUP_PATH"  # leakwatch.pth reads it, for scripts that replace PYTHONPATH
_PROGRAM = "_LEAKWATCH_PROGRAM"  # the pid of the nearest program
_NONE = "none"  # on Windows, an empty variable is no variable
_NOTE = "_LEAKWATCH_FOLDER_NOTE"
JOB_FOLDER, SPOOL = "_LEAKWATCH_JOB_FOLDER", "_LEAKWATCH_SPOOL"

# Commands and modules that only start other Python processes.
_LAUNCHERS = (
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
    "deepspeed",
    "deepspeed.launcher.launch",
)


def variables(note: os.PathLike[str] | None, job_folder: os.PathLike[str] | None) -> dict[str, str]:
    """The command's environment. Either the command is a program, which chooses the run's folder
    and writes it into the file `note`, or `leakwatch run` has chosen it."""
    ours = os.path.join(os.path.dirname(__file__), "path")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [ours, os.environ.get("PYTHONPATH")])),
        _PATH: ours,
        _PROGRAM: _NONE,
        SPOOL: "",
        _NOTE: os.fspath(note or ""),
        JOB_FOLDER: os.fspath(job_folder or ""),
    }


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


def _letter_with_value(word: str) -> tuple[str, str]:
    """The first letter that takes a value in an option such as "-um", and what follows it."""
    at = next((at for at, each in enumerate(word) if each in "cmWX" and word[1] != "-"), len(word))
    return word[at : at + 1], word[at + 1 :]


def is_launcher(arguments: Sequence[str]) -> bool:
    return what_python_runs(arguments).removesuffix(".exe") in _LAUNCHERS


def is_supervised() -> bool:
    """Whether this is the very program that `leakwatch run` waits for. That need not be its child:
    on Windows, a virtual environment's python.exe starts the real one."""
    return bool(os.environ.get(_NOTE)) and os.environ.get(_PROGRAM) == str(os.getpid())


def job_folder_for(wanted: Path | None) -> Path | None:
    """The folder of a rank's job: that of `leakwatch run`, unless the rank wants another."""
    from pathlib import Path

    folder = os.environ.get(JOB_FOLDER)
    return Path(folder) if folder and Path(folder).is_relative_to(wanted or folder) else wanted


def begin() -> None:
    from leakwatch.runtime.workers import entry
    from leakwatch.startup.imports import hidden_by_the_program, privately

    note, pid = os.environ.get(_NOTE), str(os.getpid())
    if is_launcher(sys.orig_argv[1:]) and os.environ.get(JOB_FOLDER):
        os.environ.update({_PROGRAM: _NONE, _NOTE: ""})
    elif os.environ.get(_PROGRAM) in (_NONE, pid):  # the second if it has run itself again
        os.environ[_PROGRAM] = pid
        with privately():
            from leakwatch.startup.program import watch_program
        watch_program(note)
        return
    if hidden_by_the_program():  # otherwise these are imported only if the child is entered
        with privately():
            import leakwatch.runtime.workers.agent  # noqa: F401
    entry.expect(os.environ.get(SPOOL) or None)
