"""Finds the runs of Lightning's `MLFlowLogger`, which MLflow itself does not count as active."""

from __future__ import annotations

from leakwatch.libraries.trackers import MLFLOW_LOGGER_MODULES
from leakwatch.trackers.client import loaded
from leakwatch.trackers.method_hooks import MethodHook


def _logger_classes() -> set[type]:
    found = (loaded(module, "MLFlowLogger") for module in MLFLOW_LOGGER_MODULES)
    return {kind for kind in found if isinstance(kind, type)}


def is_mlflow_logger(logger: object) -> bool:
    return isinstance(logger, tuple(_logger_classes()))


class LightningLoggers:
    def __init__(self) -> None:
        self._uris: dict[str, str | None] = {}  # by the ids of the open runs
        self._hooks: dict[type, list[MethodHook]] = {}

    def open_runs(self) -> dict[str, str | None]:
        for kind in _logger_classes() - self._hooks.keys():
            self._hooks[kind] = [
                MethodHook(kind, "log_graph", self.note_use),  # as each of a trainer's calls begins
                MethodHook(kind, "log_metrics", self.note_use),
                MethodHook(kind, "finalize", self._note_end),
            ]
        return self._uris.copy()

    def note_use(self, logger: object) -> None:
        """Asking the logger for its `run_id` would open a run. Only rank 0 initialises it."""
        state = vars(logger)
        if state.get("_initialized") and (run_id := state.get("_run_id")):
            self._uris[run_id] = state.get("_tracking_uri")

    def _note_end(self, logger: object) -> None:
        self._uris.pop(vars(logger).get("_run_id", ""), None)

    def release(self) -> None:
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()
