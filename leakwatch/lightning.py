"""`LeakWatchCallback` for PyTorch Lightning."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

from leakwatch.extras import needs
from leakwatch.probes.errors import is_out_of_gpu_memory
from leakwatch.runtime.attachment import Adapter, Attachment
from leakwatch.runtime.workers.ranks import Rank
from leakwatch.settings import Options

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
    from typing_extensions import Unpack
else:
    # The same library has two names, and a trainer takes callbacks of its own name only.
    with needs("lightning"):
        if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
            from pytorch_lightning import Callback
        else:
            try:
                from lightning.pytorch import Callback
            except ModuleNotFoundError:
                from pytorch_lightning import Callback

__all__ = ["LeakWatchCallback"]


class LeakWatchCallback(Adapter, Callback):
    """Pass it to the `Trainer`. A step is one of `trainer.global_step`."""

    def __init__(self, **settings: Unpack[Options]) -> None:
        self._watch = Attachment(settings)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        step, last = trainer.global_step, trainer.max_steps
        if last < 0:
            last = (trainer.max_epochs or -1) * trainer.num_training_batches  # type: ignore[assignment]
            last //= trainer.accumulate_grad_batches
        to_go = int(last) - step if math.isfinite(last) and last > 0 else None
        rank = Rank(trainer.global_rank, trainer.world_size) if trainer.world_size > 1 else None
        folder = trainer.log_dir if trainer.loggers else None  # all ranks must ask together
        self._watch.start(step, to_go, lambda: folder, within=("_run",), rank=rank)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._watch.follow(trainer.global_step)
        if self._watch.settings.stop_before_limit:  # all ranks must stop together
            stop = self._watch.should_stop
            trainer.should_stop |= trainer.strategy.reduce_boolean_decision(stop, all=False)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self._watch.progress.cycle += 1

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._watch.follow(trainer.global_step)
        self._watch.stop()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        # The model goes to its device, and is checked there, before training starts.
        if (
            not self._watch.is_running
            and trainer.world_size == 1
            and is_out_of_gpu_memory(exception)
        ):
            self._watch.start(
                trainer.global_step, None, lambda: trainer.log_dir if trainer.loggers else None
            )
        self._watch.stop(error=exception)
