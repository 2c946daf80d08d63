"""`leakwatch attach`: watches a process that is already running."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import replace
from typing import Any

import click
import psutil

from leakwatch.cli.common import (
    Failure,
    fail_on_leak_option,
    json_option,
    may_leak,
    read_settings,
    send_to_option,
    settings_options,
    show,
    stop_option,
)
from leakwatch.cli.supervisor import exit_like
from leakwatch.outputs import text
from leakwatch.outputs.phrases import plain
from leakwatch.probes import liveness, procfs
from leakwatch.run.uploader_client import wait_for_upload
from leakwatch.settings import count_of_seconds
from leakwatch.support import units
from leakwatch.support.messages import wait_for_messages
from leakwatch.transports.staging import name_of


@click.command()
@click.argument("pid", type=click.IntRange(1, 2**31 - 1))
@click.option("--seconds", metavar="N", help="Take the watch out again after this long.")
@fail_on_leak_option
@stop_option
@settings_options
@send_to_option
@json_option
def attach(pid: int, seconds: str | None, fail_on_leak: bool, as_json: bool, **given: Any) -> None:
    """Watch the running process PID and its descendants, until Ctrl-C or its end.

    It first prints what takes the memory. The program is neither stopped nor restarted.
    """
    if sys.platform != "linux":
        raise Failure("attaching works only on Linux: start the program with `leakwatch run`")
    try:
        duration = None if seconds is None else count_of_seconds(seconds)
    except ValueError as error:
        raise Failure(str(error)) from None
    with contextlib.redirect_stdout(sys.stderr):  # the module of --on-finding may print
        settings = read_settings(given)
    if not settings.enabled:
        raise Failure("LEAKWATCH_ENABLED has switched the watch off")
    if (identity := liveness.identity_of(pid)) is None:
        is_hidden = psutil.pid_exists(pid) and procfs.read_exit_status(pid) is None
        raise Failure(
            f"process {pid} is hidden from this user" if is_hidden else f"there is no process {pid}"
        )
    sys.path.append(sys.path.pop(sys.path.index("")))  # the user's modules must not hide ours
    from leakwatch.cli.attached_run import AttachedRun

    try:
        run = AttachedRun(pid, settings, duration, as_json)
        folder, found = run.watch()
    except (OSError, ValueError) as error:
        raise Failure(str(error)) from None
    wait_for_messages()
    if as_json:
        click.echo(found.to_json())
    else:
        circumstances = text.circumstances(found, run.status)
        if liveness.exists(identity) and found.state == "finished":
            watched = units.duration((found.updated or 0) - (found.started or 0))
            circumstances = f"watched for {watched}, and the job goes on"
        # The account of its memory was shown at the start, and is older than the findings.
        diagnosis = text.diagnosis(replace(found, usage=()))
        show(f"{plain(name_of(folder))}: {circumstances}\n{diagnosis}")
    wait_for_upload()
    if settings.send_to:
        from leakwatch.cli.sending import finish_sending

        finish_sending(folder, found, settings.send_to, run.status, speaks_for_job=True)
        wait_for_messages()
    exit_like(int(fail_on_leak and may_leak(found)))
