"""`LeakWatchCallback` for Keras 3, on any back end."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from leakwatch.extras import needs
from leakwatch.runtime.attachment import Adapter, Attachment
from leakwatch.settings import Options

with needs("keras"):
    from keras.callbacks import Callback, CallbackList, TensorBoard

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LeakWatchCallback"]

_Logs = dict[str, Any] | None


class LeakWatchCallback(Adapter, Callback):  # type: ignore[misc]
    """Pass it to `fit`, `evaluate` or `predict`. A step is a batch.

    Batches are counted as they begin: the hooks at a batch's end may run on another thread, and
    make Keras wait for the device.
    """

    def __init__(self, **settings: Unpack[Options]) -> None:
        super().__init__()
        self._watch = Attachment(settings)
        self._is_fitting = False
        self._last_batch = -1

    def on_train_begin(self, logs: _Logs = None) -> None:
        params = self.params or {}
        self._start(params.get("steps") and params["steps"] * params.get("epochs", 1))
        self._is_fitting = True

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        # With `steps_per_execution`, one call stands for several batches.
        self._watch.progress.advance(max(batch - self._last_batch, 1))
        self._last_batch = batch
        if self._watch.should_stop:
            self.model.stop_training = True

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._last_batch = -1

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        batches = (self.params or {}).get("steps") or 0
        self._watch.progress.advance(
            0 if self._watch.should_stop else max(batches - 1 - self._last_batch, 0)
        )
        self._watch.progress.cycle += 1

    def on_train_end(self, logs: _Logs = None) -> None:
        self._is_fitting = False
        self._watch.stop()

    def on_test_begin(self, logs: _Logs = None) -> None:
        self._is_fitting &= self._watch.is_within_its_call()
        if not self._is_fitting:
            self._start((self.params or {}).get("steps"))

    def on_test_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        if not self._is_fitting:
            self.on_train_batch_begin(batch)

    def on_test_end(self, logs: _Logs = None) -> None:
        if not self._is_fitting:
            self._watch.progress.cycle += 1
            self._watch.stop()

    on_predict_begin = on_test_begin
    on_predict_batch_begin = on_test_batch_begin
    on_predict_end = on_test_end

    def _start(self, batches: int | None) -> None:
        self._last_batch = -1
        self._watch.start(None, batches, _siblings_folder, within=("fit", "evaluate", "predict"))


def _siblings_folder() -> str | None:
    """A callback is not told of a `TensorBoard` callback beside it, but its caller knows."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_filename == CallbackList.on_train_begin.__code__.co_filename:
            siblings = frame.f_locals["self"].callbacks
            return next((each.log_dir for each in siblings if isinstance(each, TensorBoard)), None)
    return None
