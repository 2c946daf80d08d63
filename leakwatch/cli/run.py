"""`leakwatch run`: watches an unchanged command.

The command runs as it would alone, and each Python in it starts its watch from `sitecustomize`, so
its arguments, paths and streams are exactly what they would be.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

import click

from leakwatch import startup
from leakwatch.cli.command import resolve
from leakwatch.cli.command_watch import CommandWatch
from leakwatch.cli.common import Failure, json_option, read_settings, settings_options, show
from leakwatch.cli.supervisor import exit_like, supervise
from leakwatch.outputs import text
from leakwatch.report import Report
from leakwatch.runtime.post_mortem import close_run
from leakwatch.runtime.workers.spool import remove_abandoned


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="COMMAND is a module, as in `python -m`.")
@click.option("--fail-on-leak", is_flag=True, help="Exit with status 1 if a leak was found.")
@click.option("--stop-before-limit", is_flag=True, help="Send Ctrl-C shortly before memory ends.")
@settings_options
@json_option
@click.argument("program", metavar="COMMAND")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    program: str,
    arguments: tuple[str, ...],
    is_module: bool,
    fail_on_leak: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Watch any command, a Python script or a module, and all that it starts.

    Options come before it.
    """
    settings = read_settings(given)
    command = resolve(program, arguments, is_module)
    watch = CommandWatch(settings) if settings.enabled and not command.is_program else None
    with tempfile.TemporaryDirectory(prefix="leakwatch-run-") as scratch:
        note = Path(scratch, "folder")
        environment = {**os.environ, **_variables(given)}
        if settings.enabled:
            environment |= startup.variables(
                *((None, watch.folder.path) if watch else (note, None))
            )
        meanwhile = watch.watching if watch else lambda pid, helper: contextlib.nullcontext()
        try:
            pid, status = supervise(command.words, environment, meanwhile)
        except OSError as error:
            raise Failure(f"{program} cannot be started: {error.strerror}") from None
        found, is_news = watch.close(status) if watch else _close_program(note, status)
        remove_abandoned(pid)
    if found and is_news:  # it never reached its own last words
        with contextlib.suppress(OSError):  # a broken stream must not change the exit status
            words = f"leakwatch: {text.circumstances(found, status)}\n{text.diagnosis(found)}"
            show(words, err=True)
    if as_json and found:
        click.echo(found.to_json())
    exit_like(1 if fail_on_leak and status == 0 and found and found.verdict == "leak" else status)


def _variables(given: dict[str, Any]) -> dict[str, str]:
    return {
        f"LEAKWATCH_{name.upper()}": ",".join(value) if isinstance(value, tuple) else str(value)
        for name, value in given.items()
        if value
    }


def _close_program(note: Path, status: int) -> tuple[Report | None, bool]:
    if not note.exists():
        return None, False
    return close_run(Path(os.fsdecode(note.read_bytes())), status)
