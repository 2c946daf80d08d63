"""`send_to` once a run has ended: its trackers get what its own processes could not tell them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from leakwatch.libraries.trackers import TRACKER_TITLES
from leakwatch.outputs.phrases import plain
from leakwatch.outputs.report_file import read_report
from leakwatch.report import Report
from leakwatch.run.killed_run import with_true_state
from leakwatch.run.subfolders import ALL_RANKS, PROGRAM, RANK
from leakwatch.support.messages import say
from leakwatch.trackers import NOTES
from leakwatch.trackers.client import Diagnosis
from leakwatch.trackers.notes import Note, read_notes, write_notes
from leakwatch.trackers.sending_process import send_from_new_process
from leakwatch.trackers.wording import diagnosis_of, trouble_in

# A later job moves each rank's files into a subfolder of that rank's.
_PLACES = (f"{RANK}*/{NOTES}", f"{RANK}*/run-*/{NOTES}", f"{PROGRAM}*/{NOTES}")


class Undelivered(NamedTuple):
    folder: Path  # that has the note
    note: Note
    diagnosis: Diagnosis
    trouble: str
    is_post_mortem: bool

    def note_arrival(self) -> None:
        arrived = self.note._replace(told=self.trouble, is_answering=True)
        if self.note in (notes := read_notes(self.folder)):  # or a new run has taken the folder
            with contextlib.suppress(OSError):
                write_notes(self.folder, tuple(arrived if it == self.note else it for it in notes))


def send_last_diagnosis(
    folder: Path,
    send_to: Collection[str],
    status: int | None = None,
    is_awaited: bool = False,
    earlier_runs: Sequence[tuple[Path, Path | None]] = (),
) -> None:
    """Sends an ended run's last report, unless its trackers know of that trouble. It may take a minute.

    With `is_awaited`, a user is waiting, so a tracker that has just failed to answer is tried again
    only for a post-mortem. Those of `earlier_runs` go only to the servers that this run has used.
    """
    with contextlib.suppress(OSError, ValueError):
        servers = {note.address[:2] for _, note in _notes_of(folder, read_report(folder))}
        due = [
            it
            for it in undelivered(folder, status)
            if it.note.is_answering or it.is_post_mortem or not is_awaited
        ]
        for earlier, moved_from in earlier_runs:
            found = undelivered(earlier, moved_from=moved_from)
            due += [it for it in found if it.note.address[:2] in servers]
        for tracker in send_to:
            if batch := [it for it in due if it.note.address.tracker == tracker]:
                _send(tracker, batch)


def _send(tracker: str, batch: Sequence[Undelivered]) -> None:
    failure = send_from_new_process(tracker, [(it.note.address, it.diagnosis) for it in batch])
    title = TRACKER_TITLES[tracker]
    if failure:
        say(
            logging.WARNING,
            plain(f"leakwatch: the last diagnosis did not reach {title}: {failure}"),
        )
    for each in () if failure else batch:
        each.note_arrival()


def undelivered(
    folder: Path, status: int | None = None, moved_from: Path | None = None
) -> list[Undelivered]:
    found = []
    with contextlib.suppress(OSError, ValueError):
        last = read_report(folder)
        for place, note in _notes_of(folder, last, moved_from) if last.has_ended else ():
            report = _programs_own(place, last) if place.name.startswith(PROGRAM) else last
            if (trouble := trouble_in(report)) != note.told:
                diagnosis = diagnosis_of(report, status if report is last else None)
                has_died = report.state == "killed" or report.out_of_memory is not None
                found.append(Undelivered(place, note, diagnosis, trouble, has_died))
    return found


def _programs_own(place: Path, job: Report) -> Report:
    """A script may start many programs, each with a run. The job's report may know more of a death."""
    own = read_report(place)
    death, pids = job.out_of_memory, {each.pid for each in own.processes}
    if death and death.pid in pids:
        return job
    return own if own.has_ended else with_true_state(place, own)


def _notes_of(
    folder: Path, last: Report, moved_from: Path | None = None
) -> Iterator[tuple[Path, Note]]:
    """Only those of this report's processes: an earlier job may have left some."""
    home = moved_from or (folder.parent if folder.name == ALL_RANKS else folder)
    identities = {each.identity for each in last.processes}
    for place in (folder, *(file.parent for pattern in _PLACES for file in home.glob(pattern))):
        yield from ((place, note) for note in read_notes(place) if note.identity in identities)


def tell_if_no_run(folder: Path, last: Report, send_to: Collection[str]) -> None:
    with contextlib.suppress(OSError):
        used = {note.address.tracker for _, note in _notes_of(folder, last)}
        for title in (TRACKER_TITLES[it] for it in send_to if it not in used):
            say(
                logging.WARNING,
                f"leakwatch: nothing was sent to {title}, since the watch saw no open run there. "
                "It sends only to a run that the program has opened.",
            )
