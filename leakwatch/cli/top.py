"""`leakwatch top`: what takes a run's memory now."""

from __future__ import annotations

import os
from pathlib import Path

import click
import psutil

from leakwatch.cli.common import Failure, show
from leakwatch.cli.finding_runs import find_run, folder_of_process, stored_run
from leakwatch.outputs import text
from leakwatch.outputs.phrases import plain
from leakwatch.outputs.usage_now import RunAccounts, usage_now
from leakwatch.report import Report
from leakwatch.run.asking import Asker
from leakwatch.transports.staging import name_of


@click.command()
@click.argument("target", metavar="[DIR | PID]", default="leakwatch_logs")
@click.option("--json", "as_json", is_flag=True, help="Print the accounts once, as JSON.")
def top(target: str, as_json: bool) -> None:
    """Show what takes the memory of the run in DIR, or of the run that has the process PID.

    On a terminal this is a live view. Elsewhere it prints once.
    """
    if "://" in target:  # a run cannot be asked through a bucket
        with stored_run(target) as run:
            return _show_once(run.name, run.report, as_json, could_ask=False)
    try:
        folder = _folder_of(target)
        asker = Asker(folder)
        report = asker.read()
        if not report.has_ended:
            _ask(asker, folder)
            if not as_json and all(map(os.isatty, range(3))):
                from leakwatch.outputs.live_view import show_live  # slow to load

                return show_live(name_of(folder), asker.read_and_renew, asker.ask)
            report = asker.wait_for_answers()
    except (OSError, ValueError) as error:
        raise Failure(str(error)) from None
    return _show_once(name_of(folder), report, as_json, could_ask=not report.has_ended)


def _show_once(name: str, report: Report, as_json: bool, could_ask: bool) -> None:
    if not (accounts := RunAccounts.of(report)):
        raise Failure(f"{name}: {text.circumstances(report)}, {_why_none(could_ask)}")
    if as_json:
        click.echo(accounts.to_json())
    else:
        show(f"{plain(name)}: {text.circumstances(report)}\n{usage_now(report)}")


def _folder_of(target: str) -> Path:
    """A number is a pid, unless it names a run's folder and no watched process."""
    if target.isascii() and target.isdecimal():
        if folder := folder_of_process(int(target)):
            return folder
        if not Path(target).is_dir():
            raise Failure(_why_no_run(int(target)))
    return find_run(Path(target))


def _why_no_run(pid: int) -> str:
    if pid >= 2**31 or not psutil.pid_exists(pid):
        return f"there is no process {pid}, and no folder of that name"
    return f"process {pid} has no watch that this user can see: start one with `leakwatch attach {pid}`"


def _ask(asker: Asker, folder: Path) -> None:
    try:
        asker.ask()
    except OSError as error:
        raise Failure(f"only those who may write to {folder} can ask its run: {error}") from None


def _why_none(could_ask: bool) -> str:
    if not could_ask:
        return "and no account of its memory was taken. `leakwatch report` has what is known."
    return "and it has not answered. A long call may be keeping the GIL, or its leakwatch is older."
