"""W&B: figures in the program's own rows, the diagnosis in the summary and in a file, and alerts.

All of a run's metrics share one step, which each row advances. So we make no row. Even
`log(commit=False)` makes one, if the program's next row has a later step or never comes.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from leakwatch.libraries.trackers import WANDB
from leakwatch.support.files import refuse_planted_links, write_bytes
from leakwatch.trackers.client import (
    ANSWER_SECONDS,
    DIAGNOSIS_FILE,
    DIAGNOSIS_KEY,
    VERDICT_KEY,
    Address,
    CallSoon,
    Diagnosis,
    Point,
    loaded,
    without_secrets,
)
from leakwatch.trackers.method_hooks import MethodHook

OFFLINE = "offline"
# W&B takes 4,096 characters.
LONGEST_ALERT_BYTES = 4000
# An alert goes to Slack or into an email, where these could end the code block or start a tag.
_LOOK_ALIKES = str.maketrans("`<>", "\u02cb\u2039\u203a")
_ADD_ROW = "_partial_history_callback"  # the method through which `log` hands over each row


class Client:
    def before_watch(self) -> None:
        """A run knows which process it belongs to."""

    def open_runs(self) -> dict[str, Any]:
        """`wandb.run` is not set for a run that was opened beside another."""
        setup = loaded("wandb.sdk.wandb_setup", "_singleton")
        runs = [*getattr(setup, "_active_runs", ()), loaded("wandb", "run")]
        return {str(id(run)): run for run in runs if run is not None and _is_open(run)}

    def add_loggers(self, loggers: Sequence[object]) -> None:
        """Their runs are found like any other."""

    def reads_events(self) -> bool:
        return bool(_event_writers())

    def join(self, found: Any, before_finish: Callable[[], None], call_soon: CallSoon) -> Run:
        return Run(found, before_finish, call_soon)

    def release(self) -> None:
        """Only its runs have hooks."""

    def send_to_ended(self, address: Address, diagnosis: Diagnosis) -> None:
        os.environ.pop("WANDB_SERVICE", None)  # the dead program's
        if not address.folder:  # older releases upload to this, whatever `Api` is given
            os.environ["WANDB_BASE_URL"] = address.server
        _send_to_ended(address, diagnosis)


def _event_writers() -> list[Any]:
    """The classes and functions that `sync_tensorboard` has replaced."""
    return [loaded(*each) for each in (loaded("wandb", "patched") or {}).get("tensorboard", ())]


def _is_open(run: Any) -> bool:
    state = vars(run)
    # `wandb.init` sets this flag just before it returns, unless the mode is "disabled".
    is_ready = state.get("_telemetry_obj_active") and state.get("_attach_pid") == os.getpid()
    # The exit ends a run without `finish`, by closing the connection.
    connection = getattr(state.get("_wl"), "_connection", None)
    return bool(is_ready) and not (
        state["_is_finished"] or getattr(connection, "_torn_down", False)
    )


class Run:
    has_local_locks = False

    def __init__(self, run: Any, before_finish: Callable[[], None], call_soon: CallSoon) -> None:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        self._run, self._call_soon, settings = run, call_soon, run._settings
        self._files = Path(settings.files_dir).absolute()
        if settings._offline:
            self.address = Address(WANDB, OFFLINE, settings.run_id, str(self._files))
        else:
            path = f"{settings.entity}/{settings.project}/{settings.run_id}"
            self.address = Address(WANDB, without_secrets(settings.base_url), path)
        self._latest: Mapping[str, float] = {}
        self._for_next_row: Mapping[str, float] = {}
        self._has_missed_point = False  # the last one was still waiting when this one came
        self._has_seen_events = self._is_handing_over = False
        self._step = 0
        self._add_row = getattr(run, _ADD_ROW)
        vars(run)[_ADD_ROW] = self._add_row_with_figures
        self._hook = TeardownHook(before_finish, TeardownStage.EARLY)
        run._teardown_hooks.append(self._hook)
        writers = [it for it in _event_writers() if isinstance(it, type)]
        self._event_hooks = [MethodHook(it, "add_event", self._before_event) for it in writers]

    def _add_row_with_figures(self, row: Mapping[str, Any], *given: Any, **named: Any) -> Any:
        """On the program's thread."""
        if figures := self._for_next_row:
            self._for_next_row, row = {}, {**figures, **row}
        return self._add_row(row, *given, **named)

    def _before_event(self, writer: object) -> None:
        """On the program's thread. With `sync_tensorboard`, W&B's own process makes a row of each
        event a few seconds later, and adds what is waiting there."""
        self._has_seen_events = True
        if self._for_next_row and not self._is_handing_over:
            self._is_handing_over = True
            self._call_soon(self, self._hand_over_figures)

    def _hand_over_figures(self) -> None:
        figures, self._for_next_row, self._is_handing_over = self._for_next_row, {}, False
        if figures and _is_open(self._run):
            self._run.log(dict(figures), commit=False)

    def add_point(self, point: Point) -> None:
        self._has_missed_point = bool(self._for_next_row)
        self._latest = self._for_next_row = point.figures

    def send_points(self, is_last: bool) -> None:
        """TensorFlow writes its events with no Python code, so only W&B's step shows that they come."""
        is_unseen = _event_writers() and self._has_missed_point and not self._has_seen_events
        if is_unseen and not is_last and _is_open(self._run) and not self._run._settings._shared:
            step_before, self._step = self._step, self._run.step
            if self._step > step_before:
                self._hand_over_figures()

    def send_diagnosis(self, diagnosis: Diagnosis) -> bool:
        if not _is_open(self._run):
            if self.address.folder:
                _send_to_ended(self.address, diagnosis)
            return bool(self.address.folder)
        self._run.summary.update({**self._latest, **_summary(diagnosis)})
        if self._files.is_dir():  # a process that was handed the run may not know its folder
            path = _write_file(self._files, diagnosis)
            self._run.save(str(path), base_path=str(self._files), policy="now")
        return True

    def send_alert(self, title: str, text: str) -> None:
        if _is_open(self._run):
            start = text.translate(_LOOK_ALIKES).encode()[:LONGEST_ALERT_BYTES]
            self._run.alert(title, f"```\n{start.decode(errors='ignore')}\n```", level="WARN")

    def send_to_neighbour(self, address: Address, diagnosis: Diagnosis) -> None:
        _send_to_ended(address, diagnosis)

    def release(self) -> None:
        """The list of hooks is replaced, not changed, since `finish` may be going through it."""
        for hook in self._event_hooks:
            hook.remove()
        state = vars(self._run)
        if state.get(_ADD_ROW) == self._add_row_with_figures:
            del state[_ADD_ROW]
        state["_teardown_hooks"] = [it for it in state["_teardown_hooks"] if it is not self._hook]


def _summary(diagnosis: Diagnosis) -> dict[str, str]:
    return {VERDICT_KEY: diagnosis.verdict, DIAGNOSIS_KEY: diagnosis.text}


def _write_file(files: Path, diagnosis: Diagnosis) -> Path:
    """In one step, since W&B may be uploading the file."""
    path = files / DIAGNOSIS_FILE
    path.parent.mkdir(exist_ok=True)
    refuse_planted_links(path.parent)
    draft = path.with_suffix(".tmp")
    write_bytes(draft, diagnosis.text.encode())
    return draft.replace(path)


def _send_to_ended(address: Address, diagnosis: Diagnosis) -> None:
    """Resuming the run would change its state, which the public API does not.

    An offline run's log is left alone. It names the file, which `wandb sync` reads when it uploads.
    """
    if address.folder:
        files = Path(address.folder)
        os.stat(files.parent / f"run-{address.run}.wandb")  # or it is no folder of that run's
        _write_file(files, diagnosis)
        return
    from wandb import Api

    run: Any = Api({"base_url": address.server}, timeout=ANSWER_SECONDS).run(address.run)
    run.summary.update(_summary(diagnosis))
    with tempfile.TemporaryDirectory() as folder:
        run.upload_file(str(_write_file(Path(folder), diagnosis)), root=folder)
