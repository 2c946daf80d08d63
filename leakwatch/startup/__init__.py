"""Starts a watch as the interpreter starts, in a program under `leakwatch run` and its children."""

from __future__ import annotations

import os
import sys

_SUPERVISOR, _NOTE = "_LEAKWATCH_SUPERVISOR", "_LEAKWATCH_FOLDER_NOTE"


def variables(note: os.PathLike[str]) -> dict[str, str]:
    """The environment for the program, which writes its run's folder into the file `note`."""
    path = [os.path.join(os.path.dirname(__file__), "path"), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        _SUPERVISOR: str(os.getpid()),
        _NOTE: os.fspath(note),
    }


def begin() -> None:
    if os.environ.get(_SUPERVISOR) != str(os.getppid()):
        from leakwatch.workers import entry

        entry.enter(None)
        return
    from leakwatch.startup.program import ProgramWatch

    sys.path.insert(0, os.getcwd())  # for `on_finding`: the script's folder is not there yet
    try:
        watch = ProgramWatch({}, counts_steps=False)
    finally:
        del sys.path[0]
    watch.start()
    if watch.publisher:
        with watch.boundary, open(os.environ[_NOTE], "wb") as note:
            note.write(os.fsencode(watch.publisher.path))
