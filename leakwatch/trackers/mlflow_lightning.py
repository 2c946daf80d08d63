"""Finds the runs of Lightning's `MLFlowLogger`, which MLflow itself does not count as active."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from leakwatch.libraries.trackers import MLFLOW_LOGGER_MODULES
from leakwatch.trackers.client import loaded


def _logger_classes() -> set[type]:
    return {
        kind for it in MLFLOW_LOGGER_MODULES if isinstance(kind := loaded(it, "MLFlowLogger"), type)
    }


def is_mlflow_logger(logger: object) -> bool:
    return isinstance(logger, tuple(_logger_classes()))


class _NotingDescriptor:
    """Replaces a method, notes who looks it up, and returns the original."""

    def __init__(self, original: Any, is_inherited: bool, note: Callable[[object], None]) -> None:
        self.original, self.is_inherited, self._note = original, is_inherited, note

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None:
            self._note(instance)
        return self.original.__get__(instance, owner)


class LightningLoggers:
    def __init__(self) -> None:
        self._uris: dict[str, str | None] = {}  # by the ids of the open runs
        self._classes: set[type] = set()
        # The trainer calls the first as each of its calls begins, and the last as it ends.
        self._notes = {
            "log_graph": self.note_use,
            "log_metrics": self.note_use,
            "finalize": self._note_end,
        }

    def open_runs(self) -> dict[str, str | None]:
        for kind in _logger_classes() - self._classes:
            self._classes.add(kind)
            for name, note in self._notes.items():
                is_inherited = name not in vars(kind)
                setattr(kind, name, _NotingDescriptor(getattr(kind, name), is_inherited, note))
        return self._uris.copy()

    def note_use(self, logger: object) -> None:
        """Asking the logger for its `run_id` would open a run. Only rank 0 initialises it."""
        state = vars(logger)
        if state.get("_initialized") and (run_id := state.get("_run_id")):
            self._uris[run_id] = state.get("_tracking_uri")

    def _note_end(self, logger: object) -> None:
        self._uris.pop(vars(logger).get("_run_id", ""), None)

    def release(self) -> None:
        while self._classes:
            kind = self._classes.pop()
            for name in self._notes:
                if isinstance(ours := vars(kind).get(name), _NotingDescriptor):
                    delattr(kind, name) if ours.is_inherited else setattr(kind, name, ours.original)
