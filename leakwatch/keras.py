"""`LeakWatchCallback` for Keras 3 on any back end, and for Keras 2 (`tf_keras`)."""

from __future__ import annotations

import importlib.util
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from leakwatch.attachment import Adapter, Attachment
from leakwatch.probes import ranks
from leakwatch.settings import Options
from leakwatch.support.extras import needs

if TYPE_CHECKING:
    from keras.callbacks import Callback
    from typing_extensions import Unpack
else:
    # Keras 3 and tf_keras each accept the other's callbacks, if they have the expected methods.
    with needs("keras"):
        if importlib.util.find_spec("tf_keras") and not importlib.util.find_spec("keras"):
            from tf_keras.callbacks import Callback
        else:
            from keras.callbacks import Callback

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
        self._stop_flag = "stop_training"  # the model's attribute that ends the present call
        self._supports_tf_logs = True  # otherwise Keras 2 fetches each batch's logs from the device

    def _implements_train_batch_hooks(self) -> bool:
        """Keras 2 asks this of every callback."""
        return True

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    def on_train_begin(self, logs: _Logs = None) -> None:
        params = self.params or {}
        batches = params.get("steps") and params["steps"] * params.get("epochs", 1)
        self._start(batches, "stop_training")
        self._is_fitting = True

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        # With `steps_per_execution`, one call stands for several batches.
        self._watch.progress.advance(max(batch - self._last_batch, 1))
        self._last_batch = batch
        self._stop_if_due()

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._last_batch = -1

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        batches = (self.params or {}).get("steps") or 0
        self._watch.progress.advance(
            0 if self._watch.should_stop else max(batches - 1 - self._last_batch, 0)
        )
        self._watch.progress.cycle += 1
        # Stop only here, not during validation: a checkpoint would be chosen on partial results.
        self._stop_if_due()

    def on_train_end(self, logs: _Logs = None) -> None:
        self._is_fitting = False
        self._watch.stop()

    def on_test_begin(self, logs: _Logs = None) -> None:
        self._start_unless_fitting("stop_evaluating")

    def on_predict_begin(self, logs: _Logs = None) -> None:
        self._start_unless_fitting("stop_predicting")

    def on_test_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        if not self._is_fitting:
            self.on_train_batch_begin(batch)

    def on_test_end(self, logs: _Logs = None) -> None:
        if not self._is_fitting:
            self._watch.progress.cycle += 1
            self._watch.stop()

    on_predict_batch_begin = on_test_batch_begin
    on_predict_end = on_test_end

    def _start_unless_fitting(self, stop_flag: str) -> None:
        self._is_fitting &= self._watch.is_within_its_call()
        if not self._is_fitting:
            self._start((self.params or {}).get("steps"), stop_flag)

    def _start(self, batches: int | None, stop_flag: str) -> None:
        watch = self._watch
        self._last_batch, self._stop_flag = -1, stop_flag
        if watch.settings.stop_before_limit:
            watch.boundary.run_on_own_thread(self._see_if_it_can_stop)
        folder = partial(_tensorboards_folder, _siblings())
        watch.start(None, batches, folder, within=("fit", "evaluate", "predict"))

    def _see_if_it_can_stop(self) -> None:
        """Older releases can stop only `fit`. And one rank must not stop alone: the others would
        wait for it, and Keras gives them no way to vote."""
        self._watch.can_stop = hasattr(self.model, self._stop_flag) and not _has_peers(self.model)

    def _stop_if_due(self) -> None:
        if self._watch.should_stop:
            setattr(self.model, self._stop_flag, True)


def _has_peers(model: Any) -> bool:
    """Whether other processes may be training the same model."""
    # Check the model's backend first: other libraries import JAX too, and asking JAX starts it.
    is_on_jax = any(".backend.jax." in kind.__module__ for kind in type(model).__mro__)
    strategy = getattr(model, "distribute_strategy", None)
    return bool(
        ranks.current()
        or (is_on_jax and sys.modules["jax"].process_count() > 1)
        or (strategy and strategy.extended._in_multi_worker_mode())
    )


def _siblings() -> list[Any]:
    """The other callbacks. Keras does not pass them in, so they are found in the calling frames."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        caller = frame.f_code.co_name.endswith("_begin") and frame.f_locals.get("self")
        if _is_a(caller, "CallbackList"):
            return list(vars(caller).get("callbacks", ()))
    return []


def _tensorboards_folder(callbacks: list[Any]) -> str | None:
    return next((each.log_dir for each in callbacks if _is_a(each, "TensorBoard")), None)


def _is_a(instance: object, name: str) -> bool:
    """Like `isinstance`, but by name, since the class may come from Keras 3 or from tf_keras."""
    return any(kind.__name__ == name for kind in type(instance).__mro__)
