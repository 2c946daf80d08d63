"""`LeakWatchCallback` for PyTorch Lightning."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

from leakwatch.attachment import Adapter, Attachment
from leakwatch.probes.errors import is_out_of_gpu_memory
from leakwatch.probes.ranks import Rank
from leakwatch.settings import Options
from leakwatch.support.extras import needs

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer, loggers
    from typing_extensions import Unpack
else:
    # Lightning has two package names, and a trainer accepts only callbacks from its own.
    with needs("lightning"):
        if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
            from pytorch_lightning import Callback, loggers
        else:
            try:
                from lightning.pytorch import Callback, loggers
            except ModuleNotFoundError:
                from pytorch_lightning import Callback, loggers

__all__ = ["LeakWatchCallback"]

_TRACKER_LOGGERS = {"wandb": "WandbLogger", "mlflow": "MLFlowLogger"}


class LeakWatchCallback(Adapter, Callback):
    """Pass it to the `Trainer`. A step is one of `trainer.global_step`."""

    def __init__(self, **settings: Unpack[Options]) -> None:
        self._watch = Attachment(settings)
        self._minimums: tuple[int | None, int | None] | None = None  # saved while we override them

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        step, last = trainer.global_step, trainer.max_steps
        if last < 0:
            last = (trainer.max_epochs or -1) * trainer.num_training_batches  # type: ignore[assignment]
            last //= trainer.accumulate_grad_batches
        to_go = int(last) - step if math.isfinite(last) and last > 0 else None
        rank = (
            Rank(trainer.global_rank, trainer.world_size, trainer.num_nodes > 1)
            if trainer.world_size > 1
            else None
        )
        folder = trainer.log_dir if trainer.loggers else None  # a collective call on all ranks
        watch, kinds = self._watch, loggers.TensorBoardLogger
        watch.logs_headline_to_events = any(isinstance(it, kinds) for it in trainer.loggers)
        watch.loggers = trainer.loggers
        watch.start(step, to_go, lambda: folder, within=("_run",), rank=rank)
        watch.loggers = ()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._watch.follow(trainer.global_step)
        self._vote_on_stopping(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        is_due = getattr(getattr(trainer, "_logger_connector", None), "should_update_logs", False)
        if is_due and trainer.loggers and trainer.is_global_zero and self._watch.headline:
            self._watch.boundary.run_on_own_thread(_log, trainer, self._watch)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        """Stop here if due: waiting for the next batch would run another validation first."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._vote_on_stopping(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self._watch.progress.cycle += 1

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._restore_minimums(trainer)
        self._watch.follow(trainer.global_step)
        self._watch.stop()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._restore_minimums(trainer)
        # The model moves to its device before training starts, and can run out of memory there.
        if (
            not self._watch.is_running
            and trainer.world_size == 1
            and is_out_of_gpu_memory(exception)
        ):
            self._watch.start(
                trainer.global_step, None, lambda: trainer.log_dir if trainer.loggers else None
            )
        self._watch.stop(error=exception)

    def _vote_on_stopping(self, trainer: Trainer) -> None:
        """A collective call: every rank must make it, and all of them stop together."""
        if not self._watch.settings.stop_before_limit:
            return
        if trainer.strategy.reduce_boolean_decision(self._watch.should_stop, all=False):
            trainer.should_stop = True
            # Lightning ignores `should_stop` until it has reached these minimums.
            self._minimums = self._minimums or (trainer.min_epochs, trainer.min_steps)
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def _restore_minimums(self, trainer: Trainer) -> None:
        if self._minimums:
            trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = self._minimums
            self._minimums = None


def _log(trainer: Trainer, watch: Attachment) -> None:
    """Logs our figures when Lightning logs, at its step. `LightningModule.log` would also add them
    to the metrics that other callbacks read."""
    if trainer.fit_loop._should_accumulate():
        return
    served = tuple(getattr(loggers, _TRACKER_LOGGERS[tracker]) for tracker in watch.send_to)
    for logger in (each for each in trainer.loggers if not isinstance(each, served)):
        figures = {f"leakwatch/{name}": value for name, value in watch.headline.items()}
        if isinstance(logger, loggers.WandbLogger):
            # W&B counts each row as a step, so add the figures to its next row.
            logger.experiment.log(figures, commit=False)
        else:
            logger.log_metrics(figures, step=trainer.fit_loop.epoch_loop._batches_that_stepped)
