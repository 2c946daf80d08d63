"""`leakwatch run`: watches an unchanged command.

The command runs as it would alone, and each Python in it starts its watch from `sitecustomize`, so
its arguments, paths and streams are exactly what they would be.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import click

from leakwatch.cli.common import (
    Failure,
    fail_on_leak_option,
    json_option,
    may_leak,
    read_settings,
    send_to_option,
    settings_options,
    stop_option,
)
from leakwatch.cli.supervisor import exit_like
from leakwatch.startup.command import CommandError, original_environment, resolve
from leakwatch.startup.unwatched import become, say_why


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="COMMAND is a module, as in `python -m`.")
@fail_on_leak_option
@stop_option
@settings_options
@send_to_option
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
    try:
        command = resolve(program, arguments, is_module)
    except CommandError as error:
        raise Failure(str(error)) from None
    try:
        with contextlib.redirect_stdout(sys.stderr):  # the module of --on-finding may print
            settings = read_settings(given)
        if not settings.enabled:
            become(command)
        sys.path.append(sys.path.pop(sys.path.index("")))  # the user's modules must not hide ours
        from leakwatch.cli.watched_run import WatchedRun  # a dependency may be broken

        watched = WatchedRun(command, settings, original_environment() | _variables(given))
    except (Failure, CommandError) as error:
        raise Failure(str(error)) from None
    except Exception as error:  # noqa: BLE001 - the command runs, whatever keeps us from starting
        say_why(error)
        become(command)
    status, found = watched.finish(as_json)
    exit_like(1 if fail_on_leak and status == 0 and found and may_leak(found) else status)


def _variables(given: dict[str, Any]) -> dict[str, str]:
    return {
        f"LEAKWATCH_{name.upper()}": ",".join(value) if isinstance(value, tuple) else str(value)
        for name, value in given.items()
        if value
    }
