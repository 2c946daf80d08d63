"""`LeakWatchCallback` for Hugging Face's `Trainer`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from leakwatch.extras import needs
from leakwatch.runtime.attachment import Adapter, Attachment
from leakwatch.settings import Options

with needs("transformers"):
    import torch
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LeakWatchCallback"]


class LeakWatchCallback(Adapter, TrainerCallback):
    """Pass it to the `Trainer`. A step is one of `state.global_step`."""

    def __init__(self, **settings: Unpack[Options]) -> None:
        self._watch = Attachment(settings)
        self._is_only_evaluating = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._start(args, state, state.max_steps - state.global_step, ("train",))

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """An evaluation outside of training can run out of memory too."""
        if not self._watch.is_running and self._watch.settings.enabled:
            self._start(args, state, None, ("evaluate", "predict"))
            self._is_only_evaluating = True

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self._is_only_evaluating:
            self._watch.stop(for_good=True)

    on_predict = on_evaluate

    def _start(
        self,
        args: TrainingArguments,
        state: TrainerState,
        to_go: int | None,
        within: tuple[str, ...],
    ) -> None:
        self._is_only_evaluating = False
        # All of `output_dir` is uploaded but for `_*` and checkpoints, and ours has source lines.
        name = "_leakwatch" if args.push_to_hub else "leakwatch"
        self._watch.start(state.global_step, to_go, lambda: args.output_dir, within, subfolder=name)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._watch.follow(state.global_step)
        stop = self._watch.should_stop
        if self._watch.settings.stop_before_limit and args.world_size > 1:  # all ranks together
            votes = torch.tensor(float(stop), device=args.device)
            torch.distributed.all_reduce(votes)
            stop = bool(votes)
        control.should_training_stop |= stop

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._watch.progress.cycle += 1

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._watch.stop()
