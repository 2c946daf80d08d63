"""`LeakWatchCallback` for Hugging Face's `Trainer`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from leakwatch.attachment import Adapter, Attachment
from leakwatch.outputs.ignore_rules import SUBFOLDER, UNPUSHED_SUBFOLDER, make_folder
from leakwatch.settings import Options
from leakwatch.support.extras import needs

with needs("transformers"):
    import torch
    from accelerate.utils import reduce
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer_callback import CallbackHandler

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LeakWatchCallback"]

_TRACKER_CALLBACKS = {"wandb": "WandbCallback", "mlflow": "MLflowCallback"}


class LeakWatchCallback(Adapter, TrainerCallback):
    """Pass it to the `Trainer`. A step is one of `state.global_step`."""

    def __init__(self, **settings: Unpack[Options]) -> None:
        self._watch = Attachment(settings)
        self._is_training = self._is_only_evaluating = False
        self._reporters: list[Any] = []  # callbacks whose `on_log` we have wrapped

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._start(args, state, state.max_steps - state.global_step, ("train",))
        self._watch.can_stop = True
        self._is_training = True
        self._leave_reporters()
        if self._watch.is_running and state.is_world_process_zero:
            self._watch.boundary.run_on_own_thread(self._join_reporters, sys._getframe())

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """An evaluation outside of training can run out of memory too."""
        if not self._watch.is_running and self._watch.settings.enabled:
            self._start(args, state, None, ("evaluate", "predict"))
            self._is_only_evaluating, self._watch.can_stop = True, False

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._is_training:
            self._vote_on_stopping(args, control)
        self.on_predict()

    def on_predict(self, *_: Any, **__: Any) -> None:
        if self._is_only_evaluating:
            self._watch.stop(for_good=True)

    def _start(
        self,
        args: TrainingArguments,
        state: TrainerState,
        to_go: int | None,
        within: tuple[str, ...],
    ) -> None:
        self._is_only_evaluating = False
        folder = partial(_output_dir, args)
        self._watch.start(state.global_step, to_go, folder, within, subfolder=UNPUSHED_SUBFOLDER)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._watch.follow(state.global_step)
        self._vote_on_stopping(args, control)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._watch.progress.cycle += 1

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._is_training = False
        self._leave_reporters()
        self._watch.stop()

    def _vote_on_stopping(self, args: TrainingArguments, control: TrainerControl) -> None:
        """A collective call: every rank must make it, and all of them stop together."""
        stop = self._watch.should_stop
        if self._watch.settings.stop_before_limit and args.world_size > 1:
            stop = bool(reduce(torch.tensor(float(stop), device=args.device), "sum"))
        if stop:
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"  # save, as after the last step

    def _join_reporters(self, frame: FrameType) -> None:
        """Adds our figures to the logs of the `report_to` callbacks. They get each log before this
        callback does, and a separate log of ours would advance W&B's step."""
        served = {_TRACKER_CALLBACKS[tracker] for tracker in self._watch.send_to}
        for callback in _siblings(frame):
            modules = [kind.__module__ for kind in type(callback).__mro__]
            is_reporter = any(each.startswith("transformers.integrations") for each in modules)
            is_served = any(kind.__name__ in served for kind in type(callback).__mro__)
            if is_reporter and not is_served and "on_log" not in vars(callback):
                callback.on_log = partial(self._log_with_figures, callback.on_log)
                self._reporters.append(callback)

    def _leave_reporters(self) -> None:
        while self._reporters:
            vars(self._reporters.pop()).pop("on_log", None)

    def _log_with_figures(self, on_log: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if "loss" in (named.get("logs") or ()):  # a training log, not an evaluation's
            figures = {f"leakwatch/{name}": value for name, value in self._watch.headline.items()}
            named["logs"] = {**named["logs"], **figures}
        return on_log(*given, **named)


def _output_dir(args: TrainingArguments) -> str | None:
    """A later script may push this folder, so our files go in a subfolder that `Trainer` leaves
    out. The usual name, `leakwatch`, is a link to it, which a push does not follow."""
    if args.output_dir and "://" not in str(args.output_dir) and not args.push_to_hub:
        with contextlib.suppress(OSError):  # the name is taken, or the disk has no links
            make_folder(Path(args.output_dir, UNPUSHED_SUBFOLDER))
            Path(args.output_dir, SUBFOLDER).symlink_to(
                UNPUSHED_SUBFOLDER, target_is_directory=True
            )
    return args.output_dir


def _siblings(frame: Any) -> list[Any]:
    """The other callbacks. `Trainer` does not pass them in, so they are found in the calling frames."""
    while frame := frame.f_back:
        if frame.f_code is CallbackHandler.call_event.__code__:
            return list(frame.f_locals["self"].callbacks)
    return []
