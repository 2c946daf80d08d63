"""`leakwatch check-env`: is it the env or the trainer?"""

from __future__ import annotations

import ast
import contextlib
import json
import sys
from typing import Any

import click

from leakwatch.checks import envs
from leakwatch.checks.checker import Checker
from leakwatch.cli.common import Failure, json_option, read_settings, settings_options, show
from leakwatch.outputs import text
from leakwatch.run.folder import default_path
from leakwatch.settings import count_of_seconds
from leakwatch.support.masking import masked


@click.command("check-env")
@click.argument("env")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--kwargs", metavar="JSON", default="{}", help="Keyword arguments, as one object.")
@click.option(
    "--seconds",
    type=count_of_seconds,
    metavar="SECONDS",
    default=Checker.SECONDS,
    show_default=True,
    help="How long each kind of call is repeated.",
)
@settings_options
@json_option
def check_env(
    env: str, pairs: tuple[str, ...], kwargs: str, seconds: float, as_json: bool, **given: Any
) -> None:
    """Drive an env alone with random actions, and say which of its calls leaks.

    ENV is an id, module:EnvId, or module:factory, for a gymnasium, gym or PettingZoo env.
    Exit status: 0 clean, 1 leak, 2 could not run.
    """
    settings, arguments = read_settings(given), _arguments(kwargs, pairs)
    checker = Checker(
        settings, seconds, settings.log_dir or default_path(), lambda line: show(line, err=True)
    )
    try:
        with contextlib.redirect_stdout(sys.stderr):  # an env's prints are no part of the answer
            found = envs.check_env(env, arguments, checker)
    except Exception as error:  # noqa: BLE001 - whatever the user's env raises
        reason = " ".join(masked(str(error)).split())
        raise Failure(f"could not run {env}: {type(error).__name__}: {reason}") from None
    if as_json:
        click.echo(found.to_json())
    else:
        show(text.diagnosis(found))
    sys.exit(found.verdict == "leak")


def _arguments(kwargs: str, pairs: tuple[str, ...]) -> dict[str, Any]:
    arguments = _value(kwargs)
    if not isinstance(arguments, dict):
        raise Failure(f"--kwargs must be a JSON object, not {masked(kwargs)!r}")
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (equals and key.isidentifier()):
            raise Failure(f"an env's argument is written KEY=VALUE, not {masked(pair)!r}")
        arguments[key] = _value(value)
    return arguments


def _value(written: str) -> Any:
    """JSON, a Python literal, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(written)
    return written
