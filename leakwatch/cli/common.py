"""What the commands share: the settings as options, errors in one line, and printing."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import click

from leakwatch.libraries.trackers import TRACKER_TITLES
from leakwatch.outputs.phrases import plain
from leakwatch.report import Report
from leakwatch.settings import Options, Settings
from leakwatch.support.progress_bars import line_start

_Command = TypeVar("_Command", bound=Callable[..., Any])
# By the words that a heading begins with.
_COLOURS = {
    r"leakwatch: (confirmed: )?(leak|out of) ": "red",
    r"leakwatch: suspected leak ": "yellow",
}


class Failure(click.ClickException):
    """The command could not do its job."""

    exit_code = 2

    def show(self, file: Any = None) -> None:
        click.echo(f"leakwatch: {plain(self.message.removeprefix('leakwatch: '))}", err=True)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
fail_on_leak_option = click.option(
    "--fail-on-leak", is_flag=True, help="Exit with status 1 if it leaked, or ended still rising."
)
stop_option = click.option(
    "--stop-before-limit", is_flag=True, help="Send Ctrl-C shortly before memory ends."
)
send_to_option = click.option(
    "--send-to",
    metavar="|".join(TRACKER_TITLES),
    multiple=True,
    help="Send the curves and the diagnosis to the run that the program has open there.",
)


def settings_options(command: _Command) -> _Command:
    options = [
        click.option(
            "--log-dir",
            metavar="DIR",
            help="The folder or bucket for the report.",
        ),
        click.option("--ignore", metavar="PATTERN", multiple=True, help="Growth that is intended."),
        click.option("--snapshots", metavar="auto|always", help="When tracemalloc runs."),
        click.option("--memory-limit", metavar="SIZE", help="A further limit, such as 16GiB."),
        click.option("--on-finding", metavar="MODULE:FUNCTION", help="Called with each finding."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def read_settings(given: dict[str, Any]) -> Settings:
    sys.path.insert(0, "")  # as under `python -c`, for the user's own modules
    try:
        return Settings.read(cast(Options, {name: value or None for name, value in given.items()}))
    except (ValueError, ModuleNotFoundError) as error:
        raise Failure(str(error)) from None


def may_leak(report: Report) -> bool:
    return report.verdict == "leak" or any(it.alive and it.rising for it in report.processes)


def show(text: str, err: bool = False) -> None:
    """Colours each heading, unless NO_COLOR is set. click drops the colours in a pipe."""
    if err:  # the program may have left a progress bar there; several lines are a diagnosis
        click.echo(line_start(sys.stderr, is_warning="\n" in text), nl=False, err=True)
    for line in text.splitlines():
        if line.startswith("leakwatch:") and not os.environ.get("NO_COLOR"):
            colours = (colour for words, colour in _COLOURS.items() if re.match(words, line))
            line = click.style(line, fg=next(colours, None), bold=True)
        click.echo(line, err=err)
