"""`--send-to`, once the command's program has ended and its report has been shown."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from leakwatch.report import Report
from leakwatch.run.last_diagnosis import send_last_diagnosis, tell_if_no_run
from leakwatch.run.post_mortem import earlier_runs


def finish_sending(
    folder: Path, last: Report, send_to: Sequence[str], status: int | None, speaks_for_job: bool
) -> None:
    if speaks_for_job:
        tell_if_no_run(folder, last, send_to)
    send_last_diagnosis(folder, send_to, status, is_awaited=True, earlier_runs=list(earlier_runs))
