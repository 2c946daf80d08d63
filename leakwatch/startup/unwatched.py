"""Runs the command all the same when the watch cannot start. It needs only the standard library."""

from __future__ import annotations

import contextlib
import getopt
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from leakwatch.startup.command import Command, CommandError, original_environment, resolve
from leakwatch.support.masking import masked

# Those of `leakwatch run`, for when click cannot be imported. A test keeps the two alike.
LONG_OPTIONS = (
    *("fail-on-leak", "stop-before-limit", "json"),
    *("log-dir=", "ignore=", "snapshots=", "memory-limit=", "on-finding=", "send-to="),
)


def say_why(error: Exception) -> None:
    _say(f"running unwatched, since the watch cannot start: {type(error).__name__}: {error}")


def become(command: Command) -> NoReturn:
    """This process is replaced by the command, so that nothing of ours is left."""
    environment = original_environment()
    try:
        if sys.platform == "win32":
            sys.exit(subprocess.call(command.words, env=environment))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these as it starts
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command.words[0], command.words, environment)
    except OSError as error:
        fail(str(command.cannot_start(error)))


def run_without_click(arguments: Sequence[str], error: Exception) -> NoReturn:
    """`arguments` are what follows `leakwatch run`, and `error` is why it could not be loaded."""
    try:
        options, words = getopt.getopt(list(arguments), "m", list(LONG_OPTIONS))
        if not words:
            raise CommandError("no command was given")
        command = resolve(words[0], words[1:], is_module=("-m", "") in options)
    except (getopt.GetoptError, CommandError) as mistake:
        fail(str(mistake))
    say_why(error)
    become(command)


def fail(reason: str) -> NoReturn:
    _say(reason)
    sys.exit(2)


def _say(text: str) -> None:
    """One line, past the stream's buffer: text that is stuck there would change the exit status."""
    line = "".join(each if each.isprintable() else " " for each in masked(text.partition("\n")[0]))
    with contextlib.suppress(OSError):
        if sys.stderr is not None:
            os.write(2, os.fsencode(f"leakwatch: {line}\n"))
