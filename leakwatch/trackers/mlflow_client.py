"""MLflow: metrics, two tags and one artifact, all sent by the run's id.

Each metric has steps of its own, so ours cannot disturb the program's. A run that has ended still
takes all three, and keeps its status.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from leakwatch.libraries.trackers import MLFLOW
from leakwatch.trackers.client import (
    ANSWER_SECONDS,
    DIAGNOSIS_FILE,
    DIAGNOSIS_KEY,
    VERDICT_KEY,
    Address,
    Diagnosis,
    Point,
    loaded,
    without_secrets,
)
from leakwatch.trackers.mlflow_lightning import LightningLoggers, is_mlflow_logger

# With points 30 s apart, this bridges an outage of eight hours. Then the oldest are dropped.
MOST_UNSENT_POINTS = 1000
# A request may have 1,000 metrics. Fewer keep a database's lock for less long.
POINTS_PER_REQUEST = 50
# Older servers refuse a longer tag.
LONGEST_TAG_BYTES = 5000
_SQLITE = "sqlite:///"


class Client:
    def __init__(self) -> None:
        self._loggers = LightningLoggers()
        self._uri_from_variable = os.environ.get("MLFLOW_TRACKING_URI", "")

    def before_watch(self) -> None:
        """In a forked child, this makes MLflow forget the runs of the parent."""
        if active_run := loaded("mlflow", "active_run"):
            active_run()

    def open_runs(self) -> dict[str, tuple[str, str | None]]:
        """`mlflow.active_run` would give only this thread's, and only the innermost."""
        stack = loaded("mlflow.tracking.fluent", "_active_run_stack") or []
        stacks = [stack] if isinstance(stack, list) else stack.get_all_thread_values().values()
        active = [run.info.run_id for each in stacks for run in list(each)]
        runs = dict.fromkeys(active) | self._loggers.open_runs()
        return {run_id: (run_id, uri) for run_id, uri in runs.items()}

    def join(self, found: tuple[str, str | None], *_: object) -> Run:
        run_id, uri = found
        return Run(run_id, str(uri or loaded("mlflow", "get_tracking_uri")()))

    def add_loggers(self, loggers: Sequence[object]) -> None:
        for logger in loggers:
            if is_mlflow_logger(logger):
                self._loggers.note_use(logger)

    def reads_events(self) -> bool:
        return False

    def release(self) -> None:
        self._loggers.release()

    def send_to_ended(self, address: Address, diagnosis: Diagnosis) -> None:
        """The address has no password, so this process's own URI is used if it names that server."""
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(ANSWER_SECONDS)
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "1"
        own = self._uri_from_variable
        is_same = not _local_path(address.server) and without_secrets(own) == address.server
        # Older releases take the server for artifacts from the variable, whatever the client has.
        uri = os.environ["MLFLOW_TRACKING_URI"] = own if is_same else address.server
        Run(address.run, uri).send_diagnosis(diagnosis)


class Run:
    def __init__(self, run_id: str, uri: str) -> None:
        self._id, self._uri, self._path = run_id, uri, _local_path(uri)
        local = self._path and _SQLITE * uri.startswith("sqlite") + self._path
        self.address = Address(MLFLOW, local or without_secrets(uri), run_id)
        self.has_local_locks = not uri.startswith(("http:", "https:", "databricks"))
        self._points: deque[Point] = deque(maxlen=MOST_UNSENT_POINTS)
        self._batch: list[Point] = []  # taken from those, and kept until it has arrived

    def _client(self) -> Any:
        if self._path:
            os.stat(self._path)  # if it is not there, MLflow would make an empty store
        from mlflow import MlflowClient

        return MlflowClient(self._uri)

    def add_point(self, point: Point) -> None:
        self._points.append(point)

    def send_points(self, is_last: bool) -> None:
        from mlflow.entities import Metric

        while self._batch or self._points:
            while self._points and len(self._batch) < POINTS_PER_REQUEST:
                self._batch.append(self._points.popleft())
            metrics = [
                Metric(name, value, int(point.unix_time * 1000), point.step)
                for point in self._batch
                for name, value in point.figures.items()
            ]
            # Otherwise a variable could put them in the program's queue, which its exit waits for.
            self._client().log_batch(self._id, metrics, synchronous=True)
            self._batch = []

    def send_diagnosis(self, diagnosis: Diagnosis) -> bool:
        from mlflow.entities import RunTag

        start = diagnosis.text.encode()[:LONGEST_TAG_BYTES].decode(errors="ignore")
        tags = [RunTag(VERDICT_KEY, diagnosis.verdict), RunTag(DIAGNOSIS_KEY, start)]
        client = self._client()
        client.log_batch(self._id, tags=tags, synchronous=True)
        client.log_text(self._id, diagnosis.text, DIAGNOSIS_FILE)
        return True

    def send_alert(self, title: str, text: str) -> None:
        """MLflow has none."""

    def send_to_neighbour(self, address: Address, diagnosis: Diagnosis) -> None:
        Run(address.run, self._uri).send_diagnosis(diagnosis)

    def release(self) -> None:
        """It has no hooks."""


def _local_path(uri: str) -> str | None:
    """The SQLite file or the folder that a tracking URI names."""
    if uri.startswith("sqlite"):
        return os.path.abspath(unquote(uri.partition(":///")[2].partition("?")[0]))
    if uri.startswith("file:"):
        return os.path.abspath(unquote(urlsplit(uri).path))
    return None if ":" in uri or uri.startswith("databricks") else os.path.abspath(uri)
