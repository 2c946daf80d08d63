"""Decides, as each Python under `leakwatch run` starts, whether it is a program or a worker.

A *program* has a whole watch of its own. It is a Python process with nothing above it but shells
and launchers. Every other one is a worker of the nearest program.
"""

from __future__ import annotations

import os
import sys

from leakwatch import startup


def begin(hides_modules: bool) -> None:
    """`hides_modules` is whether the program has a module with the name of a standard one."""
    if not startup.is_under_run():
        return
    try:
        _begin(hides_modules)
    except Exception as error:  # noqa: BLE001 - the program runs, whatever keeps us from starting
        from leakwatch.startup.unwatched import say_why

        for name in startup.VARIABLES:  # or each of its children would fail in the same way
            os.environ.pop(name, None)
        say_why(error)


def _begin(hides_modules: bool) -> None:
    from leakwatch.attach import entry

    pid = str(os.getpid())
    if startup.is_launcher(sys.orig_argv[1:]) and os.environ.get(startup.JOB_FOLDER):
        os.environ[startup.PROGRAM] = startup.NO_PROGRAM
        os.environ.pop(startup.NOTE, None)
    # It has its own pid there if it has run itself again.
    elif os.environ.get(startup.PROGRAM) in (startup.NO_PROGRAM, pid):
        from leakwatch.startup.program import watch_program

        os.environ[startup.PROGRAM] = pid
        watch_program(os.environ.get(startup.NOTE))
        return
    if hides_modules:  # otherwise these are imported only if the child is entered
        import leakwatch.process.agent  # noqa: F401
    entry.expect(os.environ.get(startup.SPOOL) or None)
