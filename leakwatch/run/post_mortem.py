"""The last report of a run that could not write it itself, made by whoever outlives the run."""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from pathlib import Path

from leakwatch.analysis.job import in_job_order
from leakwatch.analysis.merge import merge
from leakwatch.outputs import text, usage_text
from leakwatch.outputs.output import Update
from leakwatch.outputs.phrases import plain
from leakwatch.outputs.report_file import read_report, write_report
from leakwatch.outputs.tensorboard.writer import TensorBoardWriter
from leakwatch.probes import liveness, procfs
from leakwatch.report import OutOfMemory, Report
from leakwatch.run.deaths import ended_by
from leakwatch.run.killed_run import with_true_state
from leakwatch.run.subfolders import ALL_RANKS, Subfolders
from leakwatch.support.messages import say, wait_for_messages
from leakwatch.transports import spool

# The folders of earlier runs that ended badly, each with the folder that it was moved from. With
# `send_to`, their trackers get the post-mortem once this run has shown which servers to trust.
earlier_runs: deque[tuple[Path, Path | None]] = deque(maxlen=4)


def as_it_stands(
    folder: Path, last: Report, status: int | None = None, moved_from: Path | None = None
) -> Report:
    """Brings a stored report up to date: the run's true state, and each rank's latest report.

    If a later job has moved this one's files aside, the ranks' subfolders are still in `moved_from`.
    """
    if last.has_ended:
        return last
    own = with_true_state(folder, last, status)
    home = moved_from or (folder.parent if folder.name == ALL_RANKS else folder)
    parts = Subfolders(last.started or 0).read(home, own, is_last=True)
    parts = [it for it in parts if not moved_from or (it.started or 0) <= (last.updated or 0)]
    return merge(in_job_order(parts, own)) if parts else own


def close_run(
    folder: Path, status: int | None = None, moved_from: Path | None = None
) -> tuple[Report | None, bool]:
    """Writes the last report of a run that has died. Returns it, and whether it was made just now."""
    try:
        stored = read_report(folder)
        last = as_it_stands(folder, stored, status, moved_from)
    except (OSError, ValueError):  # it could not write there, or the program has since
        return None, False
    if stored.has_ended or not last.has_ended:  # then the last rank to end will write it
        return last, False
    with contextlib.suppress(OSError):
        if write_report(folder, last) and last.out_of_memory:
            TensorBoardWriter().write(folder, Update(last, last.step))
    return last, True


def add_standing_failure(
    folder: Path, last: Report, failure: OutOfMemory | None, status: int
) -> Report:
    """For a run that wrote its own last report, before its exit status was known."""
    ended = ended_by(last, failure, status)
    if ended.out_of_memory and not last.out_of_memory:
        with contextlib.suppress(OSError):
            if write_report(folder, ended):
                TensorBoardWriter().write(folder, Update(ended, ended.step))
        say(logging.ERROR, usage_text.post_mortem(ended.out_of_memory))
    return ended


def tell_of_earlier_run(folder: Path, moved_from: Path | None = None) -> None:
    """Says that the earlier run was killed, and why, unless that has been said already."""
    last, is_news = close_run(folder, moved_from=moved_from)
    if last and (last.state == "killed" or last.out_of_memory):
        earlier_runs.append((folder, moved_from))
    if last and is_news and last.state == "killed":
        say(*news_of_earlier_run(str(folder), last))


def news_of_earlier_run(place: str, last: Report) -> tuple[int, str]:
    """The level and the text of the message about a run that was killed."""
    heading = f"leakwatch: the earlier run, in {plain(place)}, was {text.circumstances(last)}"
    if last.out_of_memory:
        return logging.WARNING, f"{heading}\n{usage_text.post_mortem(last.out_of_memory)}"
    return logging.INFO, heading


def tell_of_main_process(spool_path: str) -> None:
    """Prints the post-mortem of a main process that has died. Of its workers, only the first does."""
    pid, folder = liveness.local_pid(spool.owner_of(spool_path)), spool.claim_folder(spool_path)
    if pid and folder:
        last, is_news = close_run(folder, procfs.read_exit_status(pid))
        spool.remove(spool_path)
        if last and is_news and last.out_of_memory:
            say(logging.ERROR, usage_text.post_mortem(last.out_of_memory))
            wait_for_messages()
